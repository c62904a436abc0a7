"""Detection of cases in each supported directory layout."""
