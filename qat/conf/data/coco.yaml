_target_: qat.tasks.coco.Coco
train: ???
val: null
batch_size: 8
num_workers: 2
