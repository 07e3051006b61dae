"""`qat.quantize`: from a trained model and unlabelled samples to a checked file."""
