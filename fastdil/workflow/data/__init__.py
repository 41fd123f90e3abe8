"""The standard data folder: its labels and features, checked, aligned and loaded."""
