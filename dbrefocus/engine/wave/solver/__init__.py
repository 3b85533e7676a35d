"""The iterative solver for the reflectivity and its variance map."""
