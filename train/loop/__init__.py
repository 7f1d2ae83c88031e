"""The one training loop, and the device under it."""
