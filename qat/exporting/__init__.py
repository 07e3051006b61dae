"""From a prepared model to a checked file. `pipeline.py` has the steps in order."""
