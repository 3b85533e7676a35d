"""Calibrating the medium: motion and a slowness map."""
