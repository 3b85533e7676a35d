"""Benchmarks of frames, kernels and networks, for the `bench` command."""
