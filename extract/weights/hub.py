from reelcache.features.weights.hub import *  # noqa: F403
