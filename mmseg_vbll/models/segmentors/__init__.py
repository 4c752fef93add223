"""Whole models, from an image to its labels and maps."""
