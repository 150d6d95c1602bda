# What the segmentation recipes share. An epoch covers each image about once, in crops.
_base_ = ["runtime.py"]

train_dataloader = dict(max_batch_size=8, dataset=dict(type="SegmentationDataset"))
auto_scale_lr = dict(base_batch_size=8, rule="sqrt")
custom_hooks = [dict(type="ValidateHook", interval=None, monitor="mIoU", initial=False)]
