"""`Table` holds rows in memory, from an object or from small text files."""
