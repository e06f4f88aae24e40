"""Arrays in `.npy`, safetensors, HDF5 and Zarr files."""
