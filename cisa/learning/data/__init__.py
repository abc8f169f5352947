"""Readers of training data and its labels."""
