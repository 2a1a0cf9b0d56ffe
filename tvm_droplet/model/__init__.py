"""Whole models: import, graph passes, compilation, checking and loading."""
