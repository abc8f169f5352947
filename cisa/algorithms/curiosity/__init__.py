"""Curious agents (Shafi and Merrick, 2011): single-pass, unsupervised novelty detection."""
