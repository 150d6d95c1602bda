# The light detector, which learns fastest from a small custom set.
_base_ = ["../_base_/detection.py"]

data = dict(image_size=None)  # the images' own
model = dict(type="LightDetector", backbone=dict(type="resnet18"))
# BatchNorm's statistics over 4 unlike photographs are too noisy.
train_dataloader = dict(max_batch_size=8, dataset=dict(scales=(0.77, 1.3), crops=True, soft=True))
train_cfg = dict(max_epochs=20)
optim_wrapper = dict(optimizer=dict(lr=2e-3, betas=(0.9, 0.95), weight_decay=0.2))
# A pretrained backbone keeps its first stage and its BatchNorm statistics, and learns only late.
adapt = dict(
    _delete_=True,
    enable="auto",
    share=0.75,
    defaults=dict(model=dict(thaw=0.6), optim_wrapper=dict(pretrained_lr_mult=0.15)),
)
