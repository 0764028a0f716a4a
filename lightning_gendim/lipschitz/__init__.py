"""Lipschitz constants of the map from a layer to the output."""
