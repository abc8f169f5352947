"""The sensor role: reads inputs and publishes connections."""
