"""Readers of frames: from a video stream, an animation or a folder; and the reader of sound."""
