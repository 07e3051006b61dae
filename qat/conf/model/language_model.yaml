_target_: qat.tasks.language_model.huggingface_language_model
name: distilbert/distilgpt2
pretrained: true
