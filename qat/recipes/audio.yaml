# qat train recipe=audio data.root=FOLDER [model=gru qconfig=static]
#
# A bidirectional LSTM on log-mel features of FOLDER/CLASS/*.wav or FOLDER/CLASS_*.wav. Needs the audio extra.
defaults:
  - override /model: lstm
  - override /data: audio
  - override /schedule: from_scratch

schedule:
  float_share: 0.75
trainer:
  max_epochs: 12
  gradient_clip_val: 1.0
optimizer:
  lr: 0.006
