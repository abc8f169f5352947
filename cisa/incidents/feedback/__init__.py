"""Severity adjustments that are learnt from resolved incidents."""
