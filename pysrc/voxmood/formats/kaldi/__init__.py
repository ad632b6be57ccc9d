"""Kaldi's tables, archives, data directories and model files."""
