"""The GPU back end's tensor-core kernels, written in Triton."""
