"""The HTML report, its figures and the model card."""
