# Today's small encoders. All of them download by themselves.
extends: light
stages:
  appearance:
    model: google/siglip2-base-patch16-224  # its text tower serves `search`
    frames: 2
  detections:
    size: 600
    min_score: 0.9
  text:
    model: answerdotai/ModernBERT-base
  image:
    model: google/siglip2-base-patch16-224
  captions:
    model: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
    tasks: []
  transcript:
    model: openai/whisper-base
    tasks: []
