"""How a step becomes rows, for indexed data and for streams, and how that is saved."""
