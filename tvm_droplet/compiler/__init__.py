"""From a graph to kernels, and from kernels and their records to a library."""
