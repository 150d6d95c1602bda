# iBOT, ViT-S/16, the authors' settings for 800 epochs. Their batch of 1,024 is 16 processes. They
# also learn the lengths of the prototypes, which stay 1 here.
_base_ = ["dino_imagenet.py"]

_view = dict(type="View", interpolation="bicubic", jitter=(0.4, 0.4, 0.2, 0.1))

model = dict(
    type="IBOT",
    prototypes=8192,
    freeze_prototypes=1 / 800,
    teacher_temperature=0.07,
    temperature_warmup=30 / 800,
)
train_dataloader = dict(
    total_batch=1024,
    dataset=dict(
        views=[
            dict(_view, scale=(0.25, 1.0), blur_prob=1.0),
            dict(_view, scale=(0.25, 1.0), blur_prob=0.1, solarize_prob=0.2),
            dict(_view, count=10, scale=(0.05, 0.25), size_ratio=96 / 224),
        ]
    ),
)
train_cfg = dict(max_epochs=800)
param_scheduler = [
    dict(type="WarmupCosine", warmup=10 / 800, final=0.0005),
    dict(type="WarmupCosine", param_name="weight_decay", warmup=0.0, final=10.0),
]
