"""Image networks, on the frames of clips or on an object's picture."""
