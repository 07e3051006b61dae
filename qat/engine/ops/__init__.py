"""Stage 1: what each torch function is to a quantizer. A new op is a row in `table.py`."""
