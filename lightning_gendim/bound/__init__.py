"""Numbers to bounds: the theorem, loss constants and certificates."""
