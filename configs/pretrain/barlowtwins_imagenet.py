# Barlow Twins, ResNet-50. The paper's batch of 2,048 is 16 processes. The authors' code sums the
# correlations without a gradient and then averages the gradients, which makes them a 16th of the
# loss's: hence `loss_scale`. The decay and lambda are the paper's. Their code has 1e-6 and 0.0051.
_base_ = ["../_base_/imagenet.py"]

model = dict(
    type="BarlowTwins",
    backbone=dict(zero_init_residual=True),
    redundancy_weight=0.005,
    loss_scale=1 / 16,
    bias_rate=0.0048 / 0.2,
    hidden_dim=8192,
    out_dim=8192,
)
train_dataloader = dict(max_batch_size=128, total_batch=2048)
train_cfg = dict(max_epochs=1000)
optim_wrapper = dict(optimizer=dict(type="LARS", lr=0.2, weight_decay=1.5e-6))
param_scheduler = [dict(type="WarmupCosine", warmup=10 / 1000, final=0.001)]
sync_bn = True
