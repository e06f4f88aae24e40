"""File formats, apart from the sources that serve them."""
