"""Stage 3 of an export: checks the file in its runtimes, against the simulation and the task metric."""
