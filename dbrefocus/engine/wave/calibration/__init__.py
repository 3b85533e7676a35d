"""Estimating the medium and the elements from one frame."""
