# SimSiam, ResNet-50. The paper's batch of 512 is 8 processes.
_base_ = ["../_base_/imagenet.py"]

model = dict(
    type="SimSiam",
    backbone=dict(zero_init_residual=True),
    hidden_dim=2048,
    out_dim=2048,
    predictor_dim=512,
    projector_layers=3,
)
train_dataloader = dict(
    max_batch_size=64,
    total_batch=512,
    dataset=dict(views=[dict(type="View", count=2, scale=(0.2, 1.0), jitter=(0.4, 0.4, 0.4, 0.1))]),
)
train_cfg = dict(max_epochs=100)
optim_wrapper = dict(
    optimizer=dict(type="SGD", lr=0.05, momentum=0.9, weight_decay=1e-4),
    decay_norm_and_bias=True,
    paramwise_cfg=dict(custom_keys=dict(predictor=dict(fixed_lr=True))),
)
param_scheduler = [dict(type="WarmupCosine", warmup=0.0)]
sync_bn = True
