"""A kind of model that the package does not know goes through every command."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import selfsup
from selfsup.cli.main import main
from selfsup.weights.whole_model import load_model
from tests.tiny import write_classes

PLUGIN = """
import json
import torch
import selfsup


@selfsup.MODELS.register_module()
class Meter(selfsup.Model):
    task_name = "brightness"

    def __init__(self, **options):
        super().__init__(**options)
        self.head = torch.nn.Linear(self.backbone.out_features, 1)

    def predict(self, inputs):
        return {"level": self.head(self.backbone(inputs))}

    def loss(self, inputs, labels=None):
        error = self.predict(inputs[0])["level"][:, 0] - inputs[0].mean((1, 2, 3))
        return {"loss": error.square().mean()}


@selfsup.TASKS.register_module("brightness")
class Brightness(selfsup.Task):
    kind = "light meter"

    def levels(self, model, images):
        pictures = [picture for _, picture in model.read(model.open(images))]
        return [result["level"].item() for result in model.run(pictures)]

    def predict(self, model, images, out, *, digits=4):
        levels = [round(level, digits) for level in self.levels(model, images)]
        out.mkdir()
        (out / "levels.json").write_text(json.dumps(levels))
        return selfsup.Predictions(out / "levels.json", len(levels), 0, "Measured.")

    def evaluate(self, model, data):
        return selfsup.Scores({"brightest": max(self.levels(model, data.data))})
"""


@pytest.fixture
def plugin(tmp_path):
    (tmp_path / "light_meter.py").write_text(PLUGIN)
    yield str(tmp_path / "light_meter.py")
    del selfsup.MODELS.module_dict["Meter"], selfsup.TASKS.module_dict["brightness"]


def test_train_predict_evaluate_export_and_bench(plugin, tmp_path, capsys):
    data = write_classes(tmp_path / "images", [12], size=16) / "class0"
    config = {
        "recipe": "simclr",
        "custom_imports": {"imports": [plugin]},
        "model": {"_delete_": True, "type": "Meter", "backbone": {"type": "convnet"}},
        "train_dataloader": {"num_workers": 0},
        "data": {"crop_ratio": 1.0},
    }
    run = selfsup.train(config, data=data, epochs=1, batch_size=4, work_dir=tmp_path / "run")
    pixels = np.stack([Image.open(path) for path in sorted(data.iterdir())])
    inputs = torch.from_numpy(pixels).permute(0, 3, 1, 2)
    expected = load_model(run)(inputs, mode="predict")["level"][:, 0].tolist()

    exported = selfsup.export(run, tmp_path / "meter.onnx")
    for name, weights in (("torch", run), ("onnx", exported)):
        made = selfsup.predict(weights, data, tmp_path / name, digits=6)
        assert json.loads(made.path.read_text()) == pytest.approx(expected, abs=1e-4)
        assert selfsup.evaluate(weights, data) == {
            "brightest": pytest.approx(max(expected), abs=1e-4)
        }
    with pytest.raises(selfsup.SelfsupError, match="'threshold' is not for a light meter"):
        selfsup.predict(run, data, tmp_path / "refused", threshold=0.5)

    assert main(["evaluate", str(exported), "--data", str(data), "--import", plugin]) == 0
    assert "brightest" in capsys.readouterr().out
    (row,) = selfsup.bench(exported, iterations=2, threads=1)
    assert row["input_shape"] == "1x3x16x16" and row["runtime_ms"] > 0
