"""All surgery on the layers of a loaded model."""
