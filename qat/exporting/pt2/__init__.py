"""Stage 2 of an export, for `.pt2`: the writer and the runtimes."""
