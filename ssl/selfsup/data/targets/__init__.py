"""What is known about each image: class labels, boxes or a mask."""
