"""Fixed-length vectors that need no training. Training and scoring compute them with the same classes."""
