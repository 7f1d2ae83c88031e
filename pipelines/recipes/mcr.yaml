# The networks of the MCR paper, with the mistakes of HCRN's extraction corrected.
stages:
  appearance:
    model: timm/resnet101.tv_in1k  # torchvision's IMAGENET1K_V1 weights
  motion:
    model: resnext3d-101
  detections:
    model: torchvision/maskrcnn_resnet50_fpn
  objects: {}
  text:
    model: google-bert/bert-base-uncased
  parses:
    tasks: []
