"""A disk instead of RAM for Bayesian samplers."""
