"""A plan and batches to samples: reducing, sampling and labels."""
