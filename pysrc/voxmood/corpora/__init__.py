"""Readers that convert a sheet, a directory or a published corpus to a list of utterances."""
