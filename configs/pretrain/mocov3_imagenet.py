# MoCo v3, ResNet-50. The paper's batch of 4,096 is 32 processes.
_base_ = ["../_base_/imagenet.py"]

_view = dict(type="View", scale=(0.2, 1.0), jitter=(0.4, 0.4, 0.2, 0.1))

model = dict(
    type="MoCoV3",
    backbone=dict(zero_init_residual=True),
    temperature=1.0,
    momentum=0.99,
    hidden_dim=4096,
)
train_dataloader = dict(
    max_batch_size=128,
    total_batch=4096,
    dataset=dict(views=[dict(_view, blur_prob=1.0), dict(_view, blur_prob=0.1, solarize_prob=0.2)]),
)
train_cfg = dict(max_epochs=100)
optim_wrapper = dict(optimizer=dict(type="LARS", lr=0.6, weight_decay=1e-6))
param_scheduler = [dict(type="WarmupCosine", warmup=10 / 100)]
sync_bn = True
