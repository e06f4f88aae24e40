"""How pictures become pixels: transforms only record operations, and a renderer runs them."""
