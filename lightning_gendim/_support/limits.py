"""The stated limits on samples, rows and memory."""

MIN_SAMPLES = 8
MAX_SAMPLES = 16_384
MAX_LAYERS = 64
MAX_EMBEDDING_BYTES = 8 * 2**30
SKETCH_WIDTH = 4096
"""Wider activations are sketched down to this."""
WIDEST_EXACT_LABELS = 256
"""The l1 diameter of wider regression targets is bounded from above."""
MAX_LOGGED_EXAMPLES = 2**20
"""Of the held-out examples, the first so many can be suspects."""
MAX_FINGERPRINTS = 2**22
"""A rank keeps so many, one for each tensor of a training example."""
