"""Finds, downloads and reads networks' files. Only the functions that read them import torch."""
