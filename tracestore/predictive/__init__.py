"""Lazy maps over draws."""
