"""Read and write images and masks; atomic writes."""
