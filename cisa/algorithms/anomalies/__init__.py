"""Algorithms that run trained anomaly models on live connections."""
