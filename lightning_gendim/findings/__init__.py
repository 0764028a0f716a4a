"""What a history means: findings and a verdict, in plain words. Nothing here imports torch."""
