"""Loops for a model's layers on a CPU that TVM's schedule primitives cannot express.

A layer's kernel is ordinary TE, whose blocks name their roles. A template reads the formulas from
it, and writes the loops anew from a few settings. The settings are the coordinates of the search.
"""
