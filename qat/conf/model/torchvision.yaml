_target_: qat.tasks.models.torchvision_model
name: resnet18
pretrained: true
