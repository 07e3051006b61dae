"""Why an int8 model is as good as it is: error by layer, sensitivity, and the report."""
