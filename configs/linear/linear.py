# A linear layer on a frozen backbone, for any labelled set. Features are standardised, so that one
# learning rate suits every backbone, and crops are mild enough for small images.
_base_ = ["../_base_/classification.py"]

model = dict(feature_norm=True, balanced=True)
_view = dict(type="View", scale=(0.5, 1.0), jitter_prob=0, gray_prob=0, blur_prob=0)
train_dataloader = dict(dataset=dict(views=[_view]))
train_cfg = dict(max_epochs=30)
optim_wrapper = dict(optimizer=dict(type="SGD", lr=0.1, momentum=0.9))
param_scheduler = [dict(type="WarmupCosine")]
