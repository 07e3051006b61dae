"""What to quantize and when: plain frozen data."""
