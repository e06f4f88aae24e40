"""Machinery that several transforms share. Nothing here is public."""
