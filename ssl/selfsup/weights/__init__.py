"""Opening WEIGHTS in any project's layout, and writing them for other frameworks."""
