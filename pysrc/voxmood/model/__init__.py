"""A trained model: its schema, its storage, and the single code path from audio to a prediction."""
