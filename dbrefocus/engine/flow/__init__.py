"""Deep Bayesian REFoCUS: a flow-matching prior, and samplers of its posterior."""
