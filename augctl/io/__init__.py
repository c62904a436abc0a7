"""Image file formats, label encodings, text files and tables, and the reading of a case."""
