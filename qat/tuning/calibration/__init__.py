"""Post-training calibration. `calibrate.py` runs the passes in order."""
