"""reelcache."""
