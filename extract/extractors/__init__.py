"""The built-in extractors, by family. `reelcache.extract.registry` lists them.

An extractor imports without torch. Its network lies beside it, in a file of its own.
"""
