"""Training, prediction, evaluation and plots on the standard data folder.

Import each step from its own module: `evaluation` and `plotting` load no torch.
"""
