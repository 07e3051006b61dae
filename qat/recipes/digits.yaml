# qat train
#
# A small residual CNN on scikit-learn's digits. Needs no download.
defaults:
  - override /schedule: from_scratch

trainer:
  max_epochs: 12
