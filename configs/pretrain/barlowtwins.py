# Barlow Twins for any folder of images. A narrower head than the paper's needs a larger weight.
_base_ = ["../_base_/pretrain.py"]

model = dict(type="BarlowTwins", redundancy_weight=0.03)
# In a small batch, a wide head's correlations are mostly noise. Fitting it harms good weights.
adapt = dict(defaults=dict(model=dict(out_dim=128)))
