"""Models that give a feature for each image: the pretraining methods."""
