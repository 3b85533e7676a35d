"""The CPU back end: kernels compiled by Numba."""
