"""The experiments of Deep Bayesian REFoCUS, for any method."""
