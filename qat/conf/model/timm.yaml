_target_: qat.tasks.models.timm_model
name: resnet18.a1_in1k
pretrained: true
