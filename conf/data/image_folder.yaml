_target_: qat.tasks.image_folder.ImageFolder
root: ???
image_size: 224
batch_size: 32
num_workers: 2
