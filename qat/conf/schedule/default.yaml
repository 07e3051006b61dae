# Quantize at once; freeze BN and the observers in proportion to the run's length.
quantize_at: null
freeze_bn_at: null
freeze_observers_at: null
