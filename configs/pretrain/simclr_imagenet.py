# SimCLR, ResNet-50. The paper's batch of 4,096 is 32 processes. The 200 epochs are our choice: the
# authors' default is 100, and their best models have 1,000.
_base_ = ["../_base_/imagenet.py"]

model = dict(
    type="SimCLR",
    backbone=dict(zero_init_residual=True),
    loss_scale=2.0,
    temperature=0.1,
    hidden_dim=2048,
)
train_dataloader = dict(
    max_batch_size=128,
    total_batch=4096,
    dataset=dict(views=[dict(type="View", count=2, interpolation="bicubic")]),
)
train_cfg = dict(max_epochs=200)
optim_wrapper = dict(optimizer=dict(type="LARS", lr=0.3, weight_decay=1e-6))
param_scheduler = [dict(type="WarmupCosine", warmup=10 / 200)]
sync_bn = True
