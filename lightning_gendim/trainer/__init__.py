"""What the callback needs from a Trainer and its processes."""
