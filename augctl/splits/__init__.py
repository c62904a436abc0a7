"""Assign cases to splits, patients and folds, and read and rewrite the documents that specify them."""
