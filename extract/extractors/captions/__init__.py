"""Vision-language models, which put what a video shows into words."""
