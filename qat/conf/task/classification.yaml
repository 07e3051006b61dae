_target_: qat.tasks.classification.Classification
