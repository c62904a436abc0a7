"""Spatial operations. Each extends the transform of a sample, and reads no voxels."""
