# SimCLR for any folder of images.
_base_ = ["../_base_/pretrain.py"]

model = dict(type="SimCLR", temperature=0.2)
adapt = dict(keep_start=0.25, small_views=128)
