"""Inputs, reference outputs, and the one definition of agreement."""
