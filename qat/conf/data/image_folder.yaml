_target_: qat.tasks.image_folder.ImageFolder
root: ???
batch_size: 32
num_workers: 2
