"""Numbers to bounds: the theorem and the certificates. Nothing here imports torch."""
