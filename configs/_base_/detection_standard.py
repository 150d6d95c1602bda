# COCO's 1x schedule: 12 epochs of SGD, which is about 90,000 steps at batch 16, with the stem, the
# first stage and BatchNorm frozen. A longer side of 1067 is a shorter side of 800 at 4:3.
_base_ = ["runtime.py"]

data = dict(image_size=1067)
model = dict(backbone=dict(type="resnet50", frozen_stages=2, norm="frozen"))
train_dataloader = dict(
    total_batch=16,
    max_batch_size=4,
    dataset=dict(type="DetectionDataset", scales=(0.8, 1.0), flip=0.5),
)
train_cfg = dict(max_epochs=12)

optim_wrapper = dict(optimizer=dict(type="SGD", lr=0.02, momentum=0.9, weight_decay=1e-4))
auto_scale_lr = dict(base_batch_size=16, rule="linear")
param_scheduler = [dict(type="WarmupSteps", warmup_iters=1000, milestones=[2 / 3, 8 / 9])]

custom_hooks = [
    dict(type="ValidateHook", evaluators=[dict(type="CocoMAP")], monitor="bbox_mAP", initial=False)
]
