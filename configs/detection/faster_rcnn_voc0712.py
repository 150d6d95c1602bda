# Faster R-CNN on VOC07+12 trainval, scored on VOC07 test: pass the VOCdevkit folder as --data.
# This is the schedule of self-supervised transfer papers: 24,000 steps at batch 16 (23 epochs),
# with drops after 18,000 and 22,000, all layers trained and BatchNorm synchronised.
_base_ = ["../_base_/detection_standard.py"]

model = dict(type="FasterRCNN", backbone=dict(_delete_=True, type="resnet50"))
data = dict(watch_test=True)
sync_bn = True
train_dataloader = dict(dataset=dict(scales=(0.6, 1.0)))
train_cfg = dict(max_epochs=23)
param_scheduler = [dict(type="WarmupSteps", warmup_iters=100, milestones=[18 / 24, 22 / 24])]

custom_hooks = [
    dict(
        type="ValidateHook",
        evaluators=[dict(type="CocoMAP"), dict(type="VocMAP")],
        monitor="bbox_mAP",
        initial=False,
    )
]
