"""Using a chosen layer: its features, and a certified head on it."""
