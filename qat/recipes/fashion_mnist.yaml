# qat train recipe=fashion_mnist [data.root=FOLDER]
#
# Downloads Fashion-MNIST into data.root, unless its four IDX files are there.
defaults:
  - override /data: fashion_mnist
  - override /schedule: from_scratch

model:
  depth: 3
task:
  channels_last: true
trainer:
  max_epochs: 6
optimizer:
  weight_decay: 0.05
