# What the supervised recipes share: a crop and a flip, and top-1 and top-5 on held-out images.
_base_ = ["runtime.py"]

model = dict(type="Classifier", backbone=dict(type="resnet18"), frozen=True)
train_dataloader = dict(
    dataset=dict(
        type="ViewDataset",
        labelled=True,
        views=[dict(type="View", scale=(0.08, 1.0), jitter_prob=0, gray_prob=0, blur_prob=0)],
    )
)
default_hooks = dict(calibrate=dict(type="CalibrateHook"))
custom_hooks = [
    dict(
        type="ValidateHook",
        dataset=dict(type="HeldOutImages"),
        interval=None,
        eval_param=dict(topk=(1, 5)),
    )
]
