"""Readers of frames: from a video stream, a picture or animation, or a folder of frames."""
