# Semantic segmentation: any backbone, fine-tuned under a light decoder.
_base_ = ["../_base_/segmentation.py"]

model = dict(type="Segmenter", backbone=dict(type="resnet18"), dice_weight=1.0)
# Half-size crops take four steps in the time of one. The last tenth sees whole ones.
train_dataloader = dict(dataset=dict(small_crops=0.9))
train_cfg = dict(max_epochs=40)
optim_wrapper = dict(
    optimizer=dict(type="AdamW", lr=4e-3, weight_decay=0.01),
    clip_grad=dict(max_norm=5.0),
    pretrained_lr_mult=0.25,
)
