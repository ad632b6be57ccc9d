"""Audio samples: decoding, level, quality, voice activity and augmentation."""
