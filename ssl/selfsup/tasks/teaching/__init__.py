"""Teaching a detector or a segmenter on a pool of images without annotations."""
