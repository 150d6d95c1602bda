# DINOv2, ViT-L/16, the authors' short ImageNet-1k schedule. Their batch of 2,048 is 32 processes.
# Sinkhorn centring and the second head are the paper's: the short schedule has neither. Their
# stochastic depth is 0.3 in every block, while ours rises to that.
_base_ = ["dino_imagenet.py"]

_view = dict(type="View", interpolation="bicubic", jitter=(0.4, 0.4, 0.2, 0.1))

model = dict(
    type="DINOv2",
    backbone=dict(type="vit_large", drop_path=0.3, layer_scale=1e-5),
    momentum=0.992,
    temperature_warmup=30 / 100,
)
train_dataloader = dict(
    total_batch=2048,
    dataset=dict(
        views=[
            dict(_view, scale=(0.32, 1.0), blur_prob=1.0),
            dict(_view, scale=(0.32, 1.0), blur_prob=0.1, solarize_prob=0.2),
            dict(_view, count=8, scale=(0.05, 0.32), size_ratio=96 / 224),
        ]
    ),
)
train_cfg = dict(max_epochs=200)  # 125,000 steps: the authors' 100 epochs have 1,250 steps each
optim_wrapper = dict(
    optimizer=dict(lr=4e-3), paramwise_cfg=dict(custom_keys=dict(patch_embed=dict(lr_mult=0.2)))
)
auto_scale_lr = dict(base_batch_size=1024, rule="sqrt")
param_scheduler = [
    dict(type="WarmupCosine", warmup=10 / 100, final=0.0002),
    dict(type="WarmupCosine", param_name="weight_decay", warmup=0.0, final=10.0),
]
