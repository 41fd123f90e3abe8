"""Users' own files: videos, tables and labels, and how they become a data folder."""
