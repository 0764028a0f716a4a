"""The stated limits on samples, layers and memory."""

MIN_SAMPLES = 8
MAX_SAMPLES = 16_384
MAX_LAYERS = 64
MAX_EMBEDDING_BYTES = 8 * 2**30
SKETCH_WIDTH = 4096
"""Wider activations are sketched down to this."""
WIDEST_EXACT_LABELS = 256
"""The l1 diameter of wider regression targets is bounded from above."""
MAX_LOGGED_EXAMPLES = 2**20
"""So many held-out examples, drawn at random, keep a row. The others count only in the sums."""
MAX_FINGERPRINTS = 2**22
"""The most fingerprints that a rank keeps. Each tensor of a training example has one."""
MAX_REMEMBERED = 8192
"""So many training fingerprints go into a checkpoint, in under 100 KB."""
MAX_LISTED_CLASSES = 1000
