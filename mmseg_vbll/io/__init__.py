"""Read and write images and masks; atomic writes and folder locks."""
