"""The state directory and checkpoints."""
