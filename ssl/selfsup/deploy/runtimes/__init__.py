"""The libraries that run an exported model."""
