seed: 0
model:
  _target_: qat.tasks.models.SmallResNet
  width: 4
  depth: 1
data:
  _target_: qat.tasks.image_folder.ImageFolder
  root: images
  image_size: 8
  batch_size: 4
  num_workers: 0
task:
  _target_: qat.tasks.classification.Classification
  channels_last: true
qconfig:
  scheme: auto
  target: x86
schedule:
  quantize_at: 2
  freeze_bn_at: null
  freeze_observers_at: null
  float_share: 0.5
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.02
  weight_decay: 0.01
trainer:
  max_epochs: 4
  accelerator: auto
  devices: 1
  log_every_n_steps: 10
  enable_model_summary: false
logger:
  wandb: disabled
  name: ${text}
export:
  tolerance: null
  metric_tolerance: 0.01
  max_drop: 0.05
run_dir: /elsewhere/run
choices:
- recipe=image_folder
- model=small_resnet
- logger=csv
