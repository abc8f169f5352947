"""Supervised learning of detectors: data tables, costs, learners, the model file and its export."""
