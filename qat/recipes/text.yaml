# qat train recipe=text data.train=train.csv [data.val=dev.csv model.name=google-bert/bert-base-uncased]
#
# Fine-tunes a Hugging Face model on labelled texts in CSV, TSV or JSON Lines. Needs the transformers extra.
defaults:
  - override /model: huggingface
  - override /data: text

trainer:
  max_epochs: 3
  gradient_clip_val: 1.0
optimizer:
  lr: 0.00002
