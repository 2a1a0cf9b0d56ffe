"""A model's layers on a CPU, each kind in a file of its own.

A kind finds its pattern in a graph, and replaces that by a kernel in ordinary TE: its *formula*,
which stock TVM compiles to the right result. It then writes that kernel's loops anew from a few
settings, the coordinates of the search, in ways that TVM's schedule primitives cannot express.
"""
