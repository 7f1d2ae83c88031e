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
  audioclip:
    extractor: audio
    model: audioclip
    scale: unit  # the baseline gives it samples from -1 to 1, though it was trained on 16-bit ones
    excerpt: true  # and five seconds of each sound
  clap:
    tasks: []  # it runs when it is named
    extractor: audio
    model: laion/clap-htsat-unfused
