"""Tensors to numbers: distances, dimension, transport and label noise."""
