"""The worker role: runs the actors for its partitions."""
