# NNCLR, ResNet-50. A batch of 4,096 is 32 processes. The head sizes are the paper's. The batch,
# optimiser, schedule, temperature, queue size and views are not checked against it.
_base_ = ["../_base_/imagenet.py"]

model = dict(type="NNCLR", temperature=0.1, queue_size=98304, hidden_dim=2048, predictor_dim=4096)
train_dataloader = dict(max_batch_size=128, total_batch=4096)
train_cfg = dict(max_epochs=1000)
optim_wrapper = dict(optimizer=dict(type="LARS", lr=0.3, weight_decay=1e-6))
param_scheduler = [dict(type="WarmupCosine", warmup=10 / 1000)]
sync_bn = True
