# transformers' DETR, RT-DETR or D-FINE, fine-tuned whole: --weights hf:facebook/detr-resnet-50.
_base_ = ["../_base_/runtime.py"]

data = dict(image_size=512)  # even for smaller images: COCO's detectors miss much below it
model = dict(type="DETR", backbone=dict(type="resnet18"), head=None, options=dict(dropout=0.0))
train_dataloader = dict(
    max_batch_size=4, dataset=dict(type="DetectionDataset", scales=(0.8, 1.0), flip=0.5)
)
train_cfg = dict(max_epochs=10)

# This is the rate for a new head. A detector that starts whole learns at 0.3 times the rates.
optim_wrapper = dict(
    optimizer=dict(type="AdamW", lr=1e-4, weight_decay=1e-4), clip_grad=dict(max_norm=0.1)
)
auto_scale_lr = dict(base_batch_size=4, rule="sqrt")
param_scheduler = [dict(type="WarmupCosine", warmup=0.1)]
# A pretrained backbone is frozen, which suits a short run on a CPU. Set frozen_stages to change it.
adapt = dict(
    _delete_=True,
    enable="auto",
    defaults=dict(
        model=dict(backbone=dict(frozen_stages=-1)), optim_wrapper=dict(pretrained_lr_mult=0.1)
    ),
)

custom_hooks = [dict(type="ValidateHook", evaluators=[dict(type="CocoMAP")], monitor="bbox_mAP")]
