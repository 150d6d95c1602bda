"""lightly-train from the weights of benchmarks/adapt.py. It is AGPL, so has its own environment.

PEER/bin/python benchmarks/adapt_peer.py POOL OUT METHOD EPOCHS

It counts in whole epochs: choose as many as fill the minutes. Its settings are its defaults, but
for the image size, bfloat16, and our teacher. OUT/backbone.pth then serves as WEIGHTS.
"""

from __future__ import annotations

import os
import sys
import time

os.environ.update(LIGHTLY_TRAIN_EVENTS_DISABLED="1", NO_ALBUMENTATIONS_UPDATE="1")
os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"


def main(pool: str, out: str, method: str, epochs: str) -> None:
    began = time.time()
    import lightly_train
    import timm
    import torch

    model, arguments = timm.create_model("resnet18.a1_in1k", pretrained=True), {}
    if method == "distillation":
        any_size = dict(dynamic_img_size=True, dynamic_img_pad=True)
        name = "vit_small_patch14_dinov2.lvd142m"
        arguments["teacher"] = timm.create_model(name, pretrained=True, **any_size)
    lightly_train.pretrain(
        out=out,
        data=pool,
        model=model,
        method=method,
        method_args=arguments,
        epochs=int(epochs),
        precision="bf16-mixed",
        transform_args={"image_size": (64, 64)},
        num_workers=0,
    )
    torch.save(model.state_dict(), f"{out}/backbone.pth")
    print(f"{time.time() - began:.0f} s, {time.process_time():.0f} s of them on a CPU")


if __name__ == "__main__":
    main(*sys.argv[1:])
