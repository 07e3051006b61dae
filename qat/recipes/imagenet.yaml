# qat train recipe=imagenet data.root=FOLDER
#
# NOT RUN: no figures are claimed for this recipe.
# Fine-tunes a pretrained ResNet-50 on 8 GPUs with the usual schedule: SGD at a small rate, BN frozen
# from epoch 3 and the observers from epoch 4.
defaults:
  - override /model: torchvision
  - override /data: image_folder
  - override /optimizer: sgd
  - override /trainer: gpus

model:
  name: resnet50
data:
  smallest_crop: 0.08
  num_workers: 8
task:
  channels_last: true
  warmup_share: 0.0
optimizer:
  lr: 0.0001
schedule:
  quantize_at: 0
  freeze_bn_at: 3
  freeze_observers_at: 4
trainer:
  devices: 8
  max_epochs: 10
