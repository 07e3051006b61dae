_target_: qat.tasks.detection.Detection
