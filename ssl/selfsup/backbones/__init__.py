"""Feature extractors behind one contract. Importing this package registers them."""

from selfsup.backbones import convnet, convnext, resnet, timm_model, vit, yolo

__all__ = ["convnet", "convnext", "resnet", "timm_model", "vit", "yolo"]
