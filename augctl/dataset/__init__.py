"""`load_dataset`: discover, split, analyze and validate DATA, for every entry point."""
