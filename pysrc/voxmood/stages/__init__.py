"""The stage graph, and the build targets of each stage."""
