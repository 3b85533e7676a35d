"""Calibrating the elements, the pulse delay and a uniform speed of sound."""
