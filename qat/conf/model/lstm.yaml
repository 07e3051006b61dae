_target_: qat.tasks.models.RecurrentClassifier
cell: lstm
