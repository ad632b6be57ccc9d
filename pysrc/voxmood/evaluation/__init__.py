"""Metrics, baselines, paired comparisons and the leakage audit for held-out predictions."""
