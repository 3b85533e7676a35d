"""Runtime support for all methods: CUDA graphs, memory, timing and progress reporting."""
