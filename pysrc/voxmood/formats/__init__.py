"""File formats: Kaldi's, spreadsheets, turn files and vector tables."""
