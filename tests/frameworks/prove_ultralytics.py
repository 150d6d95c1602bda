"""A YOLO checkpoint goes in, is adapted, comes out, and Ultralytics trains on from it.

Runs in an empty folder, in an environment with selfsup and Ultralytics. Nothing is downloaded.
"""

import copy
import os
import shutil
from pathlib import Path

os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0")
os.environ["YOLO_CONFIG_DIR"] = os.getcwd()

import matplotlib
import numpy as np
import torch
from PIL import Image
from ultralytics import YOLO
from ultralytics.utils import USER_CONFIG_DIR

import selfsup
from selfsup.errors import SelfsupError

IMAGES = torch.rand(2, 3, 64, 96, generator=torch.Generator().manual_seed(0))
SHORT = dict(data="set/images", image_size=64, iters=2, batch_size=4, workers=0, device="cpu")
QUIET = {"report": False, "custom_hooks": []}


def write_set():
    font = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")
    shutil.copy(font, USER_CONFIG_DIR / "Arial.ttf")  # or Ultralytics would fetch it
    Path("set/images").mkdir(parents=True), Path("set/labels").mkdir()
    for i, pixels in enumerate(np.random.default_rng(0).integers(0, 99, (8, 64, 64, 3), np.uint8)):
        pixels[16:48, 16:48] += 150
        Image.fromarray(pixels).save(f"set/images/{i}.png")
        Path(f"set/labels/{i}.txt").write_text("0 0.5 0.5 0.5 0.5\n")
    Path("set.yaml").write_text(f"path: {Path.cwd()}/set\ntrain: images\nval: images\nnames: [a]\n")


def write_checkpoint(name):
    """As Ultralytics saves one, with statistics that keep the signal alive as trained ones do."""
    yolo = YOLO(f"{name}.yaml")
    for layer in yolo.model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        yolo.model.train()(torch.rand(8, 3, 128, 128))
    yolo.save(f"start-{name}.pt")
    return f"start-{name}.pt"


@torch.no_grad()
def their_map(model, images=IMAGES):
    model, seen = copy.deepcopy(model).eval(), []
    last = model.model[len(model.yaml["backbone"]) - 1]
    last.register_forward_hook(lambda _, __, output: seen.append(output))
    model(images)
    return seen[0]


@torch.no_grad()
def difference(weights, model):
    ours = selfsup.load_backbone(weights)
    assert (ours.preprocessing.mean, ours.preprocessing.std) == ((0, 0, 0), (1, 1, 1))
    theirs = their_map(model)
    found = float((ours.feature_maps(IMAGES)[-1] - theirs).abs().max())
    assert theirs.std() > 0.01 and found <= 1e-4, f"{weights}: maps differ by {found}"
    return found


def assert_refused(content, words):
    torch.save(content, "bad.pt")
    try:
        selfsup.load_backbone("bad.pt")
    except SelfsupError as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"loaded a file that should be refused with '{words}'")


def train_there(file, weights):
    yolo, first = YOLO(file), []
    yolo.add_callback("on_train_start", lambda t: first.append(difference(weights, t.model)))
    options = dict(epochs=1, imgsz=64, batch=4, nbs=4, workers=0, plots=False, amp=False)
    yolo.train(data="set.yaml", device="cpu", project=f"{Path.cwd()}/runs", **options)
    assert not torch.equal(their_map(yolo.model), their_map(YOLO(file).model))
    difference(yolo.trainer.last, yolo.model)  # what its trainer wrote opens here again
    again = YOLO(selfsup.export(yolo.trainer.last, "again.pt", "ultralytics"))
    torch.testing.assert_close(again.model(IMAGES)[0], yolo.model(IMAGES)[0])
    assert again.names == {0: "a"}
    return first[0]


write_set()
for name in ("yolov8n", "yolo11n-seg", "yolo11n-cls", "yolo26n", "yolo11n"):
    start = write_checkpoint(name)
    print(f"ultralytics {name}: in, maps within {difference(start, YOLO(start).model):.1e}")

run = selfsup.train("simclr", weights=start, work_dir="adapted", cfg_options=QUIET, **SHORT)
selfsup.export(run, "adapted.pt", "ultralytics")
before, after = (YOLO(file).model.state_dict() for file in (start, "adapted.pt"))
changed = {int(key.split(".")[1]) for key in before if not torch.equal(before[key], after[key])}
assert changed and max(changed) == 10, f"the neck and head must be kept, but {changed} changed"
print(f"ultralytics adapted: out and trained, maps within {train_there('adapted.pt', run):.1e}")

student = dict(backbone="ultralytics:yolo11n", teacher="random:convnet", cfg_options=QUIET)
run = selfsup.train("distill", work_dir="distilled", **student, **SHORT)
selfsup.export(run, "distilled.pt", "ultralytics")
ours = selfsup.load_backbone(run)
assert (ours.preprocessing.mean, ours.preprocessing.std) == ((0, 0, 0), (1, 1, 1))
torch.testing.assert_close(ours.feature_maps(IMAGES)[-1], their_map(YOLO("distilled.pt").model))
print("ultralytics distilled: out, equal maps")

other = {**QUIET, "model.preprocessing": dict(mean=(0.5, 0.4, 0.3), std=(0.2, 0.3, 0.4))}
run = selfsup.train("simclr", weights=start, work_dir="normalised", cfg_options=other, **SHORT)
ours, theirs = selfsup.load_backbone(run), YOLO(selfsup.export(run, "n.pt", "ultralytics")).model
inner = (..., slice(1, None), slice(1, None))
expected = ours.model[0](ours.preprocessing.normalize(255 * IMAGES))[inner]
torch.testing.assert_close(theirs.model[0](IMAGES)[inner], expected, atol=1e-3, rtol=1e-3)

assert_refused({"model": YOLO(start).model.fuse()}, "not fused")
model = YOLO(start).model
model.model[0].act = torch.nn.ReLU()
assert_refused({"model": model}, "ReLU at model.0.act")
model.yaml["activation"] = "open('ran', 'w')"
assert_refused({"model": model}, "no plain layer")
assert not Path("ran").exists()
