"""Readers of mask files. They do not import torch."""
