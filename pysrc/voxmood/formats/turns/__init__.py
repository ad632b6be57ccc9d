"""Files that record who spoke when. `reader` detects the format; each other module has one format or step."""
