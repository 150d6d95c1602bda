"""Segmentation sets: images with a class for each pixel. Reading them does not import torch."""

from selfsup.data.readers.masks.pairing import is_mask_set
from selfsup.data.segmentation.splits import SegmentationSplits, has_masks, mask_set_images
from selfsup.data.segmentation.summary import describe

__all__ = ["SegmentationSplits", "describe", "has_masks", "is_mask_set", "mask_set_images"]
