# VICReg, ResNet-50. The paper's batch of 2,048 is 16 processes. The rate ends at the paper's 0.002,
# and at 0.0016 in the authors' code. The views are BYOL's, not checked against the paper.
_base_ = ["../_base_/imagenet.py"]

model = dict(type="VICReg", backbone=dict(zero_init_residual=True), hidden_dim=8192, out_dim=8192)
train_dataloader = dict(max_batch_size=128, total_batch=2048)
train_cfg = dict(max_epochs=1000)
optim_wrapper = dict(optimizer=dict(type="LARS", lr=0.2, weight_decay=1e-6))
param_scheduler = [dict(type="WarmupCosine", warmup=10 / 1000, final=0.00125)]
sync_bn = True
