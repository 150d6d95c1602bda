"""Measuring a model in a runtime."""
