# A classifier from a few labels (--val-data) and a pool without any (--data): docs/labels.md.
_base_ = ["../_base_/runtime.py"]

model = dict(type="SelfTrain", balanced=True, backbone=dict(type="resnet18"))
# Mild, since each round's neighbours are found among these views.
_view = dict(type="View", scale=(0.4, 1.0), jitter=(0.1, 0.1, 0, 0), gray_prob=0, blur_prob=0)
train_dataloader = dict(
    max_batch_size=64, dataset=dict(type="PoolDataset", cross_validate=True, views=[_view])
)
train_cfg = dict(max_epochs=15)
optim_wrapper = dict(optimizer=dict(type="AdamW", lr=1e-3, weight_decay=0.01))
auto_scale_lr = dict(rule="sqrt")
param_scheduler = [dict(type="WarmupCosine", warmup=0.1)]
adapt = dict(
    _delete_=True,
    enable="auto",
    defaults=dict(amp=dict(enable="auto"), optim_wrapper=dict(pretrained_lr_mult=None)),
)
default_hooks = dict(rounds=dict(type="SelfTrainHook"))
custom_hooks = [dict(type="ValidateHook", evaluators=["SelfTrainScores"], interval=None)]
