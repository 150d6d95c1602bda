"""torchvision's detectors on a feature pyramid over any backbone."""
