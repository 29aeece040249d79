"""Models that are sharded for training, and their checkpoints."""
