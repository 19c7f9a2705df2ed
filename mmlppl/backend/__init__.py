"""PyTensor, numba and nutpie: compiling a density, keeping it on disk, and sampling it."""
