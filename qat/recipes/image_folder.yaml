# qat train recipe=image_folder data.root=FOLDER [model=timm model.name=mobilenetv2_100.ra_in1k]
#
# Fine-tunes a pretrained torchvision or timm model on FOLDER/train/CLASS/ and FOLDER/val/CLASS/.
defaults:
  - override /model: torchvision
  - override /data: image_folder
  - override /schedule: from_scratch

task:
  channels_last: true
trainer:
  max_epochs: 6
optimizer:
  lr: 0.0005
