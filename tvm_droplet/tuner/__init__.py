"""One call of `tune()` or `refine()`: its tasks, its loop and its result."""
