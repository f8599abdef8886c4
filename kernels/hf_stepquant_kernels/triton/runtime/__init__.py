"""Compiling and launching the kernels, and the constants that they are compiled for."""
