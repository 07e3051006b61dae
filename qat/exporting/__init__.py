"""Turns a prepared model into a checked int8 file. Start reading at `pipeline.py`."""
