"""Incident tracking, verdicts, suppression, storage and search."""
