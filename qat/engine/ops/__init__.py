"""Stage 1: the op table, which says how each torch function is quantized. A new op is a row in `table.py`."""
