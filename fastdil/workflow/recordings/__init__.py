"""Users' own files: videos, tables and annotations on the way in, and timed segments on the way out."""
