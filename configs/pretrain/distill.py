# Distillation from a frozen teacher, which --teacher names, into any backbone.
_base_ = ["../_base_/pretrain.py"]

model = dict(type="Distill", teacher="hf:facebook/dinov2-small", targets="image")
train_dataloader = dict(
    dataset=dict(
        indexed=True,
        views=[
            dict(
                type="View",
                scale=(0.4, 1.0),
                jitter=(0.2, 0.2, 0.2, 0.05),
                gray_prob=0.05,
                blur_prob=0,
            )
        ],
    )
)
adapt = dict(keep_start=0.1, small_views=128)
