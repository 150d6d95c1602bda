# I-JEPA for any folder of images. The patch size follows the image size.
_base_ = ["../_base_/pretrain.py"]

model = dict(
    type="IJEPA", momentum=0.998, backbone=dict(type="vit_tiny", patch_size=None, image_size=None)
)
train_dataloader = dict(
    dataset=dict(
        views=[dict(type="View", scale=(0.3, 1.0), jitter_prob=0, gray_prob=0, blur_prob=0)]
    )
)
