"""Model and batches to samples: choosing layers, hooks, reducing, sampling, gathering."""
