_target_: qat.tasks.plain_text.PlainText
train: ???
val: null
tokenizer: ${model.name}
block_length: 256
batch_size: 8
