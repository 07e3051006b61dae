# The first half of the epochs run in float.
defaults:
  - default
  - _self_

float_share: 0.5
