"""Hooks on a model, and the graph of operations that one batch runs."""
