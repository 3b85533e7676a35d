"""Measures of how well a frame fits its model."""
