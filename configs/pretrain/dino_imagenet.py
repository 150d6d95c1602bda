# DINO, ViT-S/16, the authors' settings for 100 epochs. Their batch of 512 is 8 processes. They clip
# each tensor's gradient to a norm of 3, while `clip_grad` clips the norm of all together.
# The momentum suits that batch: for one of 256 they advise 0.9995.
_base_ = ["../_base_/imagenet.py"]

_view = dict(type="View", interpolation="bicubic", jitter=(0.4, 0.4, 0.2, 0.1))

model = dict(
    type="DINO",
    backbone=dict(type="vit_small", patch_size=None, image_size=None, drop_path=0.1, init="normal"),
    momentum=0.996,
    prototypes=65536,
    freeze_prototypes=1 / 100,
    hidden_dim=2048,
    head_norm=False,
)
train_dataloader = dict(
    max_batch_size=64,
    total_batch=512,
    dataset=dict(
        views=[
            dict(_view, scale=(0.4, 1.0), blur_prob=1.0),
            dict(_view, scale=(0.4, 1.0), blur_prob=0.1, solarize_prob=0.2),
            dict(_view, count=8, scale=(0.05, 0.4), size_ratio=96 / 224),
        ]
    ),
)
train_cfg = dict(max_epochs=100)
optim_wrapper = dict(
    optimizer=dict(type="AdamW", lr=5e-4, weight_decay=0.04),
    clip_grad=dict(max_norm=3.0),
)
param_scheduler = [
    dict(type="WarmupCosine", warmup=10 / 100, final=0.001),
    dict(type="WarmupCosine", param_name="weight_decay", warmup=0.0, final=10.0),
]
