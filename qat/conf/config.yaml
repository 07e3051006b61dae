# docs/configuration.md lists every setting and its default.
defaults:
  - _self_
  - base
  - model: small_resnet
  - data: digits
  - task: classification
  - qconfig: auto
  - schedule: default
  - optimizer: adamw
  - trainer: default
  - logger: offline
  - export: default
  - recipe: digits

seed: 0
