# Semantic segmentation: any backbone, fine-tuned under a light decoder.
_base_ = ["../_base_/segmentation.py"]

model = dict(type="Segmenter", backbone=dict(type="resnet18"), dice_weight=1.0)
# Half-size crops take four steps in the time of one. The last steps see whole ones.
train_dataloader = dict(dataset=dict(small_crops=0.97, mix=0.5, balance=0.5))
train_cfg = dict(max_epochs=40)
optim_wrapper = dict(
    optimizer=dict(type="AdamW", lr=4e-3, weight_decay=0.01),
    clip_grad=dict(max_norm=5.0),
    pretrained_lr_mult=0.25,
)
# A pretrained backbone keeps its first stage and its BatchNorm statistics, and learns only late.
adapt = dict(
    _delete_=True,
    enable="auto",
    share=0.75,
    defaults=dict(
        model=dict(thaw=0.8),
        optim_wrapper=dict(optimizer=dict(lr=8e-3, betas=(0.9, 0.95)), pretrained_lr_mult=0.06),
    ),
)
