"""Backbones, debiasing methods and the one loop that trains them."""
