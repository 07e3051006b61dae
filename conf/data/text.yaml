_target_: qat.tasks.text.TextFiles
train: ???
val: null
text_column: text
label_column: label
tokenizer: ${model.name}
max_length: 128
batch_size: 32
