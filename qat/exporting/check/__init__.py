"""Step 3 of an export: the written file in its runtimes, against the simulation and the task metric."""
