"""Frozen results, the table of quantities, and notes. Nothing here imports torch."""
