"""The worker pool of a run, and its memory budget."""
