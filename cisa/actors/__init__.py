"""Source actors, the data manager and the algorithm actors."""
