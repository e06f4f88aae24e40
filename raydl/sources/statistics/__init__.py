"""`Source.statistics`: what it takes from samples, how it sums that up, and how it is cached."""
