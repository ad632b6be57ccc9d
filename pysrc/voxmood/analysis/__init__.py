"""The analysis graph over a recording, its cache and its nodes."""
