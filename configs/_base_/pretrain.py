# What the recipes for --data DIR share. AdamW suits every backbone, small batches and short runs.
_base_ = ["runtime.py"]

model = dict(backbone=dict(type="resnet18"))
train_dataloader = dict(
    dataset=dict(
        type="ViewDataset",
        views=[dict(type="View", count=2, scale=(0.2, 1.0), jitter=(0.4, 0.4, 0.4, 0.1))],
    )
)
optim_wrapper = dict(
    pretrained_lr_mult=0.1, optimizer=dict(type="AdamW", lr=2e-3, weight_decay=0.05)
)
auto_scale_lr = dict(rule="sqrt")

# With --weights. `defaults` replace the recipe's values, but never the user's: docs/adapting.md.
adapt = dict(
    _delete_=True,
    enable="auto",
    keep_start=0.5,
    defaults=dict(
        views="gentle",
        amp=dict(enable="auto"),
        optim_wrapper=dict(pretrained_lr_mult=None),
        train_cfg=dict(max_epochs=20),
        train_dataloader=dict(max_batch_size=64),
    ),
)
