"""Build targets with stamps, and the job arrays that the shell's launcher runs to build them."""
