"""The connection-level detectors. Each uses only the plugin contract."""
