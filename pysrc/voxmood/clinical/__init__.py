"""Screening, follow-up, recalibration and reliability."""
