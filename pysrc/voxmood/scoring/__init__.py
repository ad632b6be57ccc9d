"""Batch scoring and its outputs: tables, timelines, explanations, trajectories and recalibrated models."""
