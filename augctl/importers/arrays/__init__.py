"""Images and labels as arrays in HDF5, npz and npy files. `export.py` is the entry point."""
