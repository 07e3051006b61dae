"""Stage 3: running the examples once, to record which op feeds which."""
