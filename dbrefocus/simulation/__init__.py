"""Synthetic scenes and their echoes, computed without the engine's operators."""
