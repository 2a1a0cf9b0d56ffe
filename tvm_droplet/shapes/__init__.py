"""Sizes: their formulas, their ranges, and how those that a user gives are settled."""
