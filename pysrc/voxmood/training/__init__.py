"""Folds, grid search, gating, stacking and calibration, on arrays."""
