# DenseCL, ResNet-50. The paper's batch of 256 is 8 processes.
_base_ = ["../_base_/imagenet.py"]

model = dict(type="DenseCL", temperature=0.2, queue_size=65536, momentum=0.999, hidden_dim=2048)
train_dataloader = dict(
    max_batch_size=32,
    total_batch=256,
    dataset=dict(views=[dict(type="View", count=2, scale=(0.2, 1.0), jitter=(0.4, 0.4, 0.4, 0.1))]),
)
train_cfg = dict(max_epochs=200)
optim_wrapper = dict(
    optimizer=dict(type="SGD", lr=0.03, momentum=0.9, weight_decay=1e-4), decay_norm_and_bias=True
)
param_scheduler = [dict(type="WarmupCosine", warmup=0.0)]
