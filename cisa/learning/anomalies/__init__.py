"""Anomaly models, which are trained on normal data only and calibrated to a false-alarm rate."""
