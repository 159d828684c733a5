"""Runs in object storage, through obstore."""
