"""What several benchmarks share: kept runs, timing, tables and local servers."""
