# Light fine-tuning for a small custom set. The standard schedules are the *_voc0712 and *_coco_1x
# recipes.
_base_ = ["runtime.py"]

data = dict(image_size=512)
train_dataloader = dict(
    max_batch_size=4,
    dataset=dict(
        type="DetectionDataset",
        scales=(0.7, 1.2),
        flip=0.5,
        jitter=0.2,
        colour=0.2,
        mix=0.3,
        balance=0.7,
    ),
)
train_cfg = dict(max_epochs=10)

optim_wrapper = dict(
    optimizer=dict(type="AdamW", lr=1e-3, weight_decay=0.05),
    clip_grad=dict(max_norm=10.0),
)
auto_scale_lr = dict(base_batch_size=4, rule="sqrt")
param_scheduler = [dict(type="WarmupCosine", warmup=0.08)]

custom_hooks = [
    dict(
        type="ValidateHook",
        evaluators=[dict(type="CocoMAP")],
        interval=None,
        monitor="bbox_mAP",
        initial=False,
    )
]
