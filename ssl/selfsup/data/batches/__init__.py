"""Batches for training and scoring, and the workers that load them."""
