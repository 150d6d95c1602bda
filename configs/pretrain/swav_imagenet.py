# SwAV, ResNet-50, the authors' settings for a batch of 256, which is 4 processes. They apply LARS
# and weight decay to norms and biases too.
_base_ = ["../_base_/imagenet.py"]

model = dict(
    type="SwAV",
    prototypes=3000,
    freeze_prototypes=1 / 200,
    queue_size=3840,
    queue_start=15 / 200,
    hidden_dim=2048,
)
train_dataloader = dict(
    max_batch_size=64,
    total_batch=256,
    dataset=dict(
        views=[
            dict(type="View", count=2, scale=(0.14, 1.0)),
            dict(type="View", count=6, size_ratio=96 / 224, scale=(0.05, 0.14)),
        ]
    ),
)
train_cfg = dict(max_epochs=200)
optim_wrapper = dict(
    optimizer=dict(type="LARS", lr=0.6, weight_decay=1e-6), decay_norm_and_bias=True
)
param_scheduler = [dict(type="WarmupCosine", warmup=0.0, final=0.001)]
sync_bn = True
