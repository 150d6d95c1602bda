# DIET for small sets: each image is its own class.
_base_ = ["../_base_/pretrain.py"]

model = dict(type="DIET")
train_dataloader = dict(
    dataset=dict(
        indexed=True, views=[dict(type="View", scale=(0.2, 1.0), jitter=(0.4, 0.4, 0.4, 0.1))]
    )
)
