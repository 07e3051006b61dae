_target_: qat.tasks.detection.torchvision_detector
name: ssdlite320_mobilenet_v3_large
pretrained: true
