"""Experiments on whether the methods work. Each is a program, and its page gives the results."""
