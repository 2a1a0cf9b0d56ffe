"""Plans as points of the search."""
