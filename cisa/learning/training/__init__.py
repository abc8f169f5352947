"""Learners, training and evaluation."""
