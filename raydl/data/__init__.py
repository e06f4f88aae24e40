"""The engine reads every source through the interfaces here, and gets columns of NumPy arrays."""
