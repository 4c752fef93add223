"""Load a trained model, and take an image from its file to arrays of labels and maps."""
