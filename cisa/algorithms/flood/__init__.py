"""Flood detection by attempts, packets and bytes, on a host or on a network."""
