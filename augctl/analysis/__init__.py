"""Functions of voxels: statistics of channels, classes, tissue and lesions, and image signatures."""
