# SimSiam for any folder of images. The predictor keeps its learning rate, as in the paper.
_base_ = ["../_base_/pretrain.py"]

model = dict(type="SimSiam", out_dim=128, predictor_dim=128)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(predictor=dict(fixed_lr=True))))
adapt = dict(share=0.25, keep_start=0.75)  # of all methods, it strays furthest from good features
