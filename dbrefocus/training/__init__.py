"""Training the networks on a corpus of multistatic recordings."""
