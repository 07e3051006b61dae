# qat train recipe=language_model data.train=book.txt [model.name=HuggingFaceTB/SmolLM2-135M]
#
# Fine-tunes a causal language model on plain text, and exports it with its KV cache. Needs the transformers extra.
defaults:
  - override /model: language_model
  - override /data: plain_text
  - override /task: language_model

trainer:
  max_epochs: 1
  gradient_clip_val: 1.0

optimizer:
  lr: 0.00002

export:
  generate: true
