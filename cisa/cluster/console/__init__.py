"""The console role: tracks incidents and serves the API."""
