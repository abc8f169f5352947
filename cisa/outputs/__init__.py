"""Delivery of alerts to sinks, and automatic response to incidents."""
