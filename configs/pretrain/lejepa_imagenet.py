# LeJEPA with the authors' suggested settings, here for ViT-L/16 (they use /14). The views and the
# optimiser are their README's, with the paper's 96 px for the small crops. A batch of 512 (8
# processes) and an output of 512 are among those that the paper compares. The hidden width, drop
# path, warm-up length, `sync_bn` and the rate's scaling with the batch are our choices.
_base_ = ["../_base_/imagenet.py"]

_view = dict(type="View", jitter=(0.4, 0.4, 0.2, 0.1), solarize_prob=0.2)

model = dict(
    type="LeJEPA",
    backbone=dict(type="vit_large", patch_size=None, image_size=None, drop_path=0.1),
    sigreg_weight=0.05,
    slices=1024,
    hidden_dim=2048,
    out_dim=512,
)
train_dataloader = dict(
    max_batch_size=64,
    total_batch=512,
    dataset=dict(
        views=[
            dict(_view, count=2, scale=(0.3, 1.0)),
            dict(_view, count=6, scale=(0.05, 0.3), size_ratio=96 / 224),
        ]
    ),
)
train_cfg = dict(max_epochs=100)
optim_wrapper = dict(optimizer=dict(type="AdamW", lr=5e-4, weight_decay=0.05))
param_scheduler = [dict(type="WarmupCosine", warmup=10 / 100, final=0.001)]
auto_scale_lr = dict(base_batch_size=512, rule="sqrt")
sync_bn = True
