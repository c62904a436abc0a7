"""Geometry on plain arrays: composed transforms, splines, resampling kernels and distance transforms."""
