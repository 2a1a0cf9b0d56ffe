"""Whole models: their speed, their deployment, and the operators that they may have."""
