"""Classifiers, and making the most of a few labels."""
