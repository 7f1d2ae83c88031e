# Small models that download by themselves and are fine on a CPU.
stages:
  appearance:
    model: timm/resnet18.a1_in1k
  motion:
    model: timm/resnet18.a1_in1k  # an image network, so it runs on frame differences
  detections:
    model: facebook/detr-resnet-50
    size: 400
    min_score: 0.95  # below it, most of what this DETR adds is not there
    tasks: [choices, media]
  objects:
    tasks: [choices, media]
  text:
    model: sentence-transformers/all-MiniLM-L6-v2
  image:
    model: facebook/dinov2-small
    fit: squash
    tasks: [pairs, media]
  audio:
    model: openai/whisper-tiny
    tasks: [pairs, media]
  parses:
    tasks: []
  captions:
    model: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
    tasks: []
  transcript:
    model: openai/whisper-base
    tasks: []
