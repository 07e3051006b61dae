"""Where a quantized model loses accuracy: error by layer, sensitivity, and the HTML report."""
