"""Input decoding (bytes to records) and flow tracking (records to connections)."""
