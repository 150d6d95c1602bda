# Fine-tuning of the whole backbone, for any labelled set.
_base_ = ["../_base_/classification.py"]

model = dict(frozen=False, balanced=True)
_view = dict(type="View", scale=(0.5, 1.0), jitter_prob=0, gray_prob=0, blur_prob=0)
train_dataloader = dict(max_batch_size=128, dataset=dict(views=[_view]))
train_cfg = dict(max_epochs=30)
optim_wrapper = dict(
    optimizer=dict(type="AdamW", lr=5e-3, weight_decay=0.05),
    paramwise_cfg=dict(custom_keys={"backbone": dict(lr_mult=0.1)}),
)
auto_scale_lr = dict(rule="sqrt")
