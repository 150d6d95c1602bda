# A linear layer on the frozen patch features of --weights, as in the DINOv2 paper.
_base_ = ["../_base_/segmentation.py"]

model = dict(type="LinearSegmenter", backbone=dict(type="resnet18"), frozen=True)
train_cfg = dict(max_epochs=10)
optim_wrapper = dict(optimizer=dict(type="AdamW", lr=1e-2, weight_decay=1e-4))
