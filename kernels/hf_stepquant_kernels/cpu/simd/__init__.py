"""A toolkit for writing vector code in Numba. It knows nothing of states or pages."""
