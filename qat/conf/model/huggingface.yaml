_target_: qat.tasks.models.huggingface_classifier
name: distilbert/distilbert-base-uncased
pretrained: true
