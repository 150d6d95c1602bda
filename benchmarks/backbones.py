"""Images per CPU second of backbones, in training and in inference, on one core.

python benchmarks/backbones.py convnet resnet18 --image-size 32
"""

import argparse
import time
from functools import partial

import torch

from selfsup.engine.amp import uses_amp
from selfsup.models.build import build_backbone
from selfsup.models.fuse import for_inference
from selfsup.storage.atomic import write_json


def rate(step, batch_size, seconds):
    step()
    start, steps = time.process_time(), 0
    while not steps or time.process_time() - start < seconds:
        step()
        steps += 1
    return steps * batch_size / (time.process_time() - start)


def measure(name, images, seconds):
    backbone = build_backbone(name)
    fast = images.contiguous(memory_format=torch.channels_last)

    def train(bf16):
        with torch.autocast("cpu", enabled=bf16):
            features = backbone(fast)
        features.float().square().mean().backward()

    with torch.no_grad():
        backbone.eval()
        plain = rate(lambda: backbone(images), len(images), seconds)
        folded = for_inference(backbone)
        inference = rate(lambda: folded(fast), len(images), seconds)
    backbone.train().to(memory_format=torch.channels_last)
    precisions = {"training": False}
    if uses_amp("auto", images.device):  # emulated bfloat16 takes minutes a step
        precisions["training, bf16"] = True
    return {
        "backbone": name,
        "parameters": sum(p.numel() for p in backbone.parameters()),
        **{key: rate(partial(train, on), len(images), seconds) for key, on in precisions.items()},
        "inference": plain,
        "inference, folded and channels-last": inference,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["convnet", "resnet18", "resnet18_small"])
    parser.add_argument("--image-size", type=int, default=32)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--seconds", type=float, default=2, help="CPU time for each figure")
    parser.add_argument("--json", metavar="FILE")
    options = parser.parse_args()
    torch.set_num_threads(1)
    images = torch.randn(options.batch_size, 3, options.image_size, options.image_size)
    rows = [measure(name, images, options.seconds) for name in options.names]
    print("| " + " | ".join(rows[0]) + " |\n" + "|---" * len(rows[0]) + "|")
    for name, *figures in (row.values() for row in rows):
        print(f"| `{name}` | " + " | ".join(f"{figure:,.0f}" for figure in figures) + " |")
    if options.json:
        write_json(options.json, rows)


if __name__ == "__main__":
    main()
