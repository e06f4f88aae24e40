"""raydl as Ray Data and Ray Train see it. No other package uses their private names."""
