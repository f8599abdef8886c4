"""Compiling the kernels and running them on threads: their arguments, and their scratch memory."""
