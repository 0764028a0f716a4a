"""A recorded batch to a plan: the rows, their axes, and what the step scores."""
