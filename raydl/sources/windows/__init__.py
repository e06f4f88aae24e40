"""`Windows`: which rows a sample takes, how they are read, and how they gain a time axis."""
