# MAE, ViT-B/16. The paper's batch of 4,096 is 32 processes.
_base_ = ["../_base_/imagenet.py"]

_crop = dict(type="View", scale=(0.2, 1.0), interpolation="bicubic")

model = dict(
    type="MAE",
    backbone=dict(type="vit_base", patch_size=None, image_size=None),
    mask_ratio=0.75,
    decoder_dim=512,
    decoder_depth=8,
)
train_dataloader = dict(
    max_batch_size=128,
    total_batch=4096,
    dataset=dict(views=[dict(_crop, jitter_prob=0, gray_prob=0, blur_prob=0)]),
)
train_cfg = dict(max_epochs=800)
optim_wrapper = dict(optimizer=dict(type="AdamW", lr=1.5e-4, betas=(0.9, 0.95), weight_decay=0.05))
param_scheduler = [dict(type="WarmupCosine", warmup=40 / 800)]
