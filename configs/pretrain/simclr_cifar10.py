# SimCLR, ResNet-18, as in the CIFAR-10 command of the authors' README. The paper's appendix B.9 has
# a weight decay of 1e-6 and a ResNet-50, which is --backbone resnet50_small.
_base_ = ["../_base_/cifar10.py"]

model = dict(
    type="SimCLR",
    backbone=dict(zero_init_residual=True),
    loss_scale=2.0,
    temperature=0.5,
    hidden_dim=512,
)
train_dataloader = dict(
    dataset=dict(views=[dict(type="View", count=2, jitter=(0.4, 0.4, 0.4, 0.1))])
)
train_cfg = dict(max_epochs=1000)
optim_wrapper = dict(optimizer=dict(type="LARS", lr=1.0, weight_decay=1e-4))
param_scheduler = [dict(type="WarmupCosine", warmup=10 / 1000)]
