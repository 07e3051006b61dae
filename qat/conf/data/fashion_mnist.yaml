_target_: qat.tasks.small_images.FashionMNIST
root: data
download: true
batch_size: 128
