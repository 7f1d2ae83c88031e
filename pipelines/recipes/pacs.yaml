# The encoders of the PACS baselines, which CF-PACR builds on.
stages:
  image:
    model: google/vit-base-patch16-224-in21k
  motion:
    model: tdn-resnet101
  audio:
    model: MIT/ast-finetuned-audioset-10-10-0.4593
    most_windows: 1  # the baseline cuts the sound after one window
  text:
    model: microsoft/deberta-v3-large
  clip_image:
    extractor: image
    model: openai/clip-vit-base-patch16
  clip_text:
    model: openai/clip-vit-base-patch16
  clip_frames:
    extractor: appearance
    model: openai/clip-vit-base-patch16
    frames: 1
  clap:
    extractor: audio
    model: laion/clap-htsat-unfused
