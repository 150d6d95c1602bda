"""Semantic segmentation: a class for each pixel. Importing this package does not load torch."""
