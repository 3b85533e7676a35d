"""The scattering operator for straight rays, and delay-and-sum through the same paths."""
