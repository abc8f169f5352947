"""Incremental, unsupervised clustering of sources by behaviour."""
