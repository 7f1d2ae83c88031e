"""The models that answer, each from one paper."""
