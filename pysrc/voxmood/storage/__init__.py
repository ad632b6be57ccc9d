"""Atomic files, digests, serialization, and ownership of output directories."""
