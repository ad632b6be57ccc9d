"""Synthetic voices and the demo corpora."""
