"""Writing a prepared model as a file, running the file, and checking it."""
