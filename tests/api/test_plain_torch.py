"""A plain torch module and a plain Dataset, with nothing registered."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Dataset

import selfsup
from selfsup import SelfsupError

MEAN, STD = (torch.tensor(v).view(3, 1, 1) for v in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
QUICK = dict(epochs=2, batch_size=8, workers=0, cfg_options={"report": False})


class Squares(Dataset):
    """Dark and light noise, as `ToTensor` would give it."""

    def __init__(self):
        noise = torch.randint(100, (40, 3, 16, 16), generator=torch.Generator().manual_seed(0))
        self.images = (noise + 150 * (torch.arange(40) % 2).view(-1, 1, 1, 1)) / 255

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return self.images[index], index % 2


class LeNet(nn.Module):
    """Tied to one size, and to contiguous tensors."""

    def __init__(self, channels=3):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(channels, 4, 3, stride=2), nn.Linear(4 * 7 * 7, 12)

    def forward(self, x):
        return self.fc(self.conv(x).relu().view(len(x), -1))


def maps():
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU())


def forget_modules():
    known = selfsup.BACKBONES.module_dict
    for name in [name for name in known if name.startswith("module:")]:
        del known[name]


@pytest.fixture(autouse=True)
def _as_a_new_process():
    yield
    forget_modules()


@pytest.mark.parametrize(
    ("module", "apply"),
    [
        (LeNet(), lambda net, x: net(x)),
        (LeNet(1), lambda net, x: net(x.mean(1, keepdim=True))),
        (maps(), lambda net, x: net(x).mean((2, 3))),
        (nn.Flatten(), lambda net, x: net(x)),
    ],
)
def test_embed_gives_the_module_s_own_features(module, apply):
    data = Squares()
    features, names = selfsup.embed(module, data, workers=0)
    assert module.training and names[1] == "Squares[1]"
    expected = apply(copy.deepcopy(module).eval(), (data.images - MEAN) / STD)
    np.testing.assert_allclose(features, expected.detach(), atol=1e-5)


def test_probe_and_a_stated_normalisation():
    scores = selfsup.probe(LeNet(), Squares(), evaluators=[dict(type="KNN", k=3)], workers=0)
    assert scores["knn_top1"] == 100
    raw = selfsup.as_backbone(nn.Flatten(), mean=[0], std=[1])
    features, _ = selfsup.embed(raw, Squares(), workers=0)
    np.testing.assert_allclose(features, Squares().images.flatten(1), atol=1e-6)


def test_what_is_no_feature_extractor_is_refused():
    with pytest.raises(SelfsupError, match=r"must return features .* not shape \(2, 3, 4096\)"):
        selfsup.embed(nn.Flatten(2), Squares())
    with pytest.raises(SelfsupError, match=r"LeNet does not take float images .* S = 32"):
        selfsup.embed(LeNet(), Squares(), image_size=32)
    with pytest.raises(SelfsupError, match=r"takes 4 channel\(s\), and the images have 3"):
        selfsup.embed(LeNet(4), Squares())
    with pytest.raises(SelfsupError, match="not as a LeNet"):
        selfsup.evaluate(LeNet(), "digits")


def test_a_run_starts_from_the_module_and_reopens_with_its_like(tmp_path):
    module, data = LeNet(), Squares()
    module.conv.bias.requires_grad_(False)
    before = copy.deepcopy(module.state_dict())
    run = selfsup.train("simclr", backbone=module, data=data, work_dir=tmp_path, **QUICK)
    trained = selfsup.load_backbone(run).network
    assert isinstance(trained, LeNet) and torch.equal(module.fc.weight, before["fc.weight"])
    assert torch.equal(trained.conv.bias, before["conv.bias"])
    assert not torch.equal(trained.fc.weight, before["fc.weight"])
    features, _ = selfsup.embed(run, data, workers=0)

    forget_modules()
    selfsup.as_backbone(LeNet(1))
    with pytest.raises(SelfsupError, match=r"selfsup.as_backbone\(LeNet\(...\)\)"):
        selfsup.embed(run, data)
    selfsup.as_backbone(LeNet())
    np.testing.assert_array_equal(selfsup.embed(run, data, workers=0)[0], features)


def test_a_module_as_pretrained_weights_through_to_onnx(tmp_path):
    module, data = maps(), Squares()
    run = selfsup.train("linear", weights=module, data=data, work_dir=tmp_path / "run", **QUICK)
    expected, _ = selfsup.embed(module, data, workers=0)
    exported = selfsup.export(run, tmp_path / "model.onnx")
    np.testing.assert_allclose(selfsup.embed(exported, data, workers=0)[0], expected, atol=1e-5)
