"""What touches CUDA but not DALI. `make test-cuda` runs it with only torch, NumPy and pytest."""
