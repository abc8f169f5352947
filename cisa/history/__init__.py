"""Stored connections: Parquet segments in the state directory, and queries on them."""
