# DINOv2 for any folder of images, from scratch or from --weights hf:facebook/dinov2-small.
_base_ = ["ibot.py"]

model = dict(type="DINOv2", teacher_temperature=0.04, backbone=dict(drop_path=0.1))
