"""The universal background model, total variability and i-vectors, on arrays."""
