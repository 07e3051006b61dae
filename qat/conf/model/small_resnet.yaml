_target_: qat.tasks.models.SmallResNet
