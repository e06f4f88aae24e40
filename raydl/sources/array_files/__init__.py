"""`ArrayFiles`: finding the arrays, and reading their rows."""
