# Today's small encoders. All of them download by themselves.
extends: light
stages:
  appearance:
    model: google/siglip2-base-patch16-224  # its text tower serves `search`
    clips: auto  # one every 2 seconds, and at least 8
    frames: 2
  motion:
    clips: auto
  detections:
    clips: auto
    size: 600
    min_score: 0.9
  text:
    model: answerdotai/ModernBERT-base
  image:
    model: google/siglip2-base-patch16-224
