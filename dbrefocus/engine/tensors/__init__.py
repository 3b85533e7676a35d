"""Tensor utilities that are independent of ultrasound."""
