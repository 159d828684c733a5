"""Diagnostics computed a block of parameters at a time."""
