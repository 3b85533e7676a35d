"""The wave method's forward model: its operator and its noise weighting."""
