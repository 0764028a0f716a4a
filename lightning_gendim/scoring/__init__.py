"""A recorded step to the pairs of prediction and label that it scores."""
