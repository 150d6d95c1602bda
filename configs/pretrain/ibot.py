# iBOT for any folder of images. The patch size follows the image size.
_base_ = ["dino.py"]

# BatchNorm in a head of the class token's own makes a short run start sooner.
model = dict(
    type="IBOT",
    head_norm=True,
    shared_head=False,
    backbone=dict(type="vit_tiny", patch_size=None, image_size=None),
)
optim_wrapper = dict(optimizer=dict(lr=1e-3))
