"""The entry points of the shell scripts. They only parse arguments, and read and write files."""
