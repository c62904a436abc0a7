"""Types that every package shares: errors, notices, limits, caches, `Grid`, `Case` and `Step`."""
