from reelcache.features.weights.library import *  # noqa: F403
