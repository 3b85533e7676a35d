"""The wave method: multistatic data modelled as the echo of one reflectivity image."""
