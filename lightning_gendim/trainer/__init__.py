"""The adapter for Lightning: facts about a Trainer, and the way to its loggers."""
