from reelcache.extract.extractors.torchvision_files import *  # noqa: F403
