_target_: qat.tasks.text.TextFiles
train: ???
val: null
text_column: text
label_column: label
tokenizer: ${model.name}
batch_size: 32
