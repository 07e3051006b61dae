# qat train recipe=detection data.train=train.json [data.val=val.json model.name=fasterrcnn_mobilenet_v3_large_320_fpn]
#
# Fine-tunes one of torchvision's detectors on boxes in COCO's JSON format. Needs the detection extra.
defaults:
  - override /model: detector
  - override /data: coco
  - override /task: detection
  - override /schedule: from_scratch

trainer:
  max_epochs: 12
  gradient_clip_val: 5.0

optimizer:
  lr: 0.0003
