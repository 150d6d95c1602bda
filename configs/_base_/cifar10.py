# What the CIFAR-10 recipes share: the 3x3 stem, no blur, and a batch of 512 on one device. The
# views are SimSiam's.
_base_ = ["runtime.py"]

data = dict(source="cifar10", image_size=32, watch_test=True)
model = dict(backbone=dict(type="resnet18_small"))
train_dataloader = dict(
    batch_size=512,
    dataset=dict(
        type="ViewDataset",
        views=[dict(type="View", count=2, scale=(0.2, 1.0), jitter=(0.4, 0.4, 0.4, 0.1))],
    ),
)
