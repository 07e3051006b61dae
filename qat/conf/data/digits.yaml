_target_: qat.tasks.small_images.Digits
