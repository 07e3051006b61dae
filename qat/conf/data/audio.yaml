_target_: qat.tasks.audio.AudioFolder
root: ???
sample_rate: 16000
batch_size: 32
