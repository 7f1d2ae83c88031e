"""A trained run: its folder, its scores and its use. This file imports without torch."""

from reelcache.train.runs.folder import Run

__all__ = ["Run"]
