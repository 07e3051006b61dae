"""The `qat` command."""
