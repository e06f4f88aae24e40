"""raydl as other libraries see it. No other package uses their private names."""
