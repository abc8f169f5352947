"""Live scheduling of inputs and actors, with load shedding."""
