# HCRN's extraction to the letter, oddities included, for comparison with published numbers.
extends: mcr
stages:
  appearance:
    filter: pillow
    short_videos: hcrn
    std: [0.229, 0.224, 0.224]  # the blue one is a typo for 0.225
  motion:
    filter: pillow
    short_videos: hcrn
    mean: [0, 0, 0]  # the checkpoint was trained with its mean subtracted
  detections:
    tasks: []
  objects:
    tasks: []
