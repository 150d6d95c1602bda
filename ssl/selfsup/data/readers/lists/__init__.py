"""Tables and list files that name images and their labels."""
