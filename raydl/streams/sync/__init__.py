"""The ranks of a stream tell each other how far their lanes have got."""
