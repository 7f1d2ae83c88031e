"""One file for each built-in extractor. `reelcache.extract.registry` lists them."""
