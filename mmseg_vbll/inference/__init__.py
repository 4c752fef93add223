"""Read configs and checkpoints, and hold a model together with its data settings."""
