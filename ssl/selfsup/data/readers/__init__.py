"""Where images come from, and how they fall into splits and classes."""
