# BYOL, ResNet-50, the paper's settings for 300 epochs. Its batch of 4,096 is 32 processes.
_base_ = ["../_base_/imagenet.py"]

model = dict(type="BYOL", backbone=dict(zero_init_residual=True), momentum=0.99, hidden_dim=4096)
train_dataloader = dict(max_batch_size=128, total_batch=4096)
train_cfg = dict(max_epochs=300)
optim_wrapper = dict(optimizer=dict(type="LARS", lr=0.3, weight_decay=1e-6))
param_scheduler = [dict(type="WarmupCosine", warmup=10 / 300)]
sync_bn = True
