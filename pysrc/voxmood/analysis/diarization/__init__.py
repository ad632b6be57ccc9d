"""Two-speaker diarisation and role assignment, from one recording alone."""
