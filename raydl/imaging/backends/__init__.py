"""Pixel back ends. Each has a name, and implements `base.Backend`."""
