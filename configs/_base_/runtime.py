# What every recipe shares. docs/configuration.md explains each key.
data = dict()

# batch_size=None takes the largest batch up to max_batch_size that the data and the device suit.
# With total_batch, a step takes that many images on any number of processes, in several passes.
train_dataloader = dict(batch_size=None, max_batch_size=256, total_batch=None, num_workers=None)
train_cfg = dict(max_epochs=100, max_iters=None)

optim_wrapper = dict(
    accumulative_counts=1, clip_grad=dict(), decay_norm_and_bias=False, pretrained_lr_mult=1.0
)
auto_scale_lr = dict(enable=True, base_batch_size=256, rule="linear")
param_scheduler = [dict(type="WarmupCosine", warmup=0.05)]

default_hooks = dict(
    logger=dict(type="ProgressHook", interval=50),
    checkpoint=dict(type="CheckpointHook", interval=1, minutes=30, max_keep_ckpts=3),
    online_probe=dict(type="OnlineProbeHook"),
)
custom_hooks = [dict(type="ValidateHook", interval=None)]
vis_backends = []
report = True

backbone = None
weights = None
adapt = None  # which part of pretrained weights trains: docs/adapting.md
views = None  # the preset of augmentations for a kind of image: docs/views.md
pseudo_labels = dict()  # --pool and --teacher of a detector or a segmenter: docs/pool.md
work_dir = None
device = None
randomness = dict(seed=0, deterministic=False)
# bfloat16 on a GPU or a CPU that has it, and fp32 anywhere else.
amp = dict(enable="bfloat16", dtype=None, keep_fp32=[], tf32=True)
strategy = None  # how several processes share the model: ddp (the default), fsdp or hsdp
activation_checkpointing = False
sync_bn = False
find_unused_parameters = False
compile = False
timeout = 600
