"""Daemon status, Prometheus metrics and lag measurement."""
