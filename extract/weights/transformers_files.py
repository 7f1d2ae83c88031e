from reelcache.features.weights.transformers_files import *  # noqa: F403
