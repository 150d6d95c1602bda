# What the ImageNet recipes share. Give the folder with --data. The views are BYOL's, which most
# later papers took over.
_base_ = ["runtime.py"]

_view = dict(type="View", interpolation="bicubic", jitter=(0.4, 0.4, 0.2, 0.1))

data = dict(image_size=224, crop_ratio=0.875)
model = dict(backbone=dict(type="resnet50"))
train_dataloader = dict(
    dataset=dict(
        type="ViewDataset",
        views=[dict(_view, blur_prob=1.0), dict(_view, blur_prob=0.1, solarize_prob=0.2)],
    )
)
