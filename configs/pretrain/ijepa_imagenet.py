# I-JEPA, ViT-H/14, the authors' settings for 300 epochs. Their batch of 2,048 is 16 processes.
# Their momentum rises in a straight line, and their warm-up starts at a fifth of the rate.
_base_ = ["../_base_/imagenet.py"]

_huge = dict(type="vit_large", dim=1280, depth=32, heads=16, patch_size=14, image_size=None)
_crop = dict(type="View", scale=(0.3, 1.0), flip=0, jitter_prob=0, gray_prob=0, blur_prob=0)

model = dict(
    type="IJEPA",
    backbone=dict(_huge, init="normal"),
    momentum=0.996,
    predictor_dim=384,
    predictor_depth=12,
)
train_dataloader = dict(max_batch_size=128, total_batch=2048, dataset=dict(views=[_crop]))
train_cfg = dict(max_epochs=300)
optim_wrapper = dict(optimizer=dict(type="AdamW", lr=1e-3, weight_decay=0.04))
auto_scale_lr = dict(base_batch_size=2048)
param_scheduler = [
    dict(type="WarmupCosine", warmup=40 / 300, final=0.001),
    dict(type="WarmupCosine", param_name="weight_decay", warmup=0.0, final=10.0),
]
