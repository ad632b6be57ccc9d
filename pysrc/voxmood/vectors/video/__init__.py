"""Face tracking and local Gabor binary patterns."""
