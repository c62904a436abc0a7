"""OUT: the manifest, the store, writing samples, and `verify`."""
