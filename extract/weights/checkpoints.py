from reelcache.features.weights.checkpoints import *  # noqa: F403
