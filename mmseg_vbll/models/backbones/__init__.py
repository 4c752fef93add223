"""Backbones, and faster forward passes for stock ones."""
