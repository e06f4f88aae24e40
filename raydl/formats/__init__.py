"""File formats turn bytes into columns. Each has a folder, and `base.py` is their interface."""
