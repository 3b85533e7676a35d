"""Linear operators: the transmit encoding H, and scattering G behind one interface."""
