"""Accuracy checks of the kernels, and of the methods and networks that use them."""

from dbrefocus.verify.run import verify_kernels

__all__ = ["verify_kernels"]
