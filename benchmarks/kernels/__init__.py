"""The speed of single kernels, against other searches and libraries."""
