"""The last part of an export: checks the file in its runtimes, against the simulation and the task metric."""
