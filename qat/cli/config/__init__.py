"""From the command's arguments to a checked config."""
