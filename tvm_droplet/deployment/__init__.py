"""A library that needs no TVM: the graph as C, a small runtime, a header and a wheel."""
