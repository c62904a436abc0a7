"""The formats of annotation tools, which outline shapes on ordinary image files.

Each format's module has `read_annotations(source, path)`, which yields an `Annotation` for each image.
"""
