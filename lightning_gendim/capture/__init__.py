"""The second track of a validation: the vectors of each layer, for a sample of the examples."""
