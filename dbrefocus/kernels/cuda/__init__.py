"""The GPU back end's CUDA C++ kernels, and the Python code that launches them."""
