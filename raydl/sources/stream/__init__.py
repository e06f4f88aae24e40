"""`Stream` reads files from start to end."""
