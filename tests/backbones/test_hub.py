"""Against a stand-in for the hub's API, with the real client and its cache."""

import hashlib
import json
import logging
import threading

import pytest
import safetensors.torch
import timm
import torch
from huggingface_hub import constants, file_download
from werkzeug.serving import make_server
from werkzeug.wrappers import Request, Response

from selfsup.errors import SelfsupError
from selfsup.weights import hub
from selfsup.weights.load import load_backbone
from tests.tiny import train_tiny

NAME = "test_resnet.r160_in1k"


class Repository:
    """Each commit's weights are filled with its number. `broken` is a part of a path that fails."""

    def __init__(self):
        self.commits, self.broken = {}, None

    def push(self):
        number, model = len(self.commits) + 1, timm.create_model(NAME)
        torch.nn.init.constant_(model.bn1.bias, number)
        config = {"architecture": "test_resnet", "pretrained_cfg": {"input_size": [3, 32, 32]}}
        self.head = str(number) * 40
        self.commits[self.head] = {
            "config.json": json.dumps(config).encode(),
            "model.safetensors": safetensors.torch.save(model.state_dict()),
        }

    @Request.application
    def __call__(self, request):
        if self.broken and self.broken in request.path:
            return Response(status=400)
        commit = next((each for each in self.commits if each in request.path), self.head)
        files = self.commits[commit]
        tags = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if (name := request.path.rpartition("/")[2]) in files:
            return Response(files[name], headers={"X-Repo-Commit": commit, "ETag": tags[name]})
        tree = [dict(type="file", path=n, size=len(files[n]), oid=tags[n]) for n in files]
        about = dict(id="a/b", sha=commit, siblings=[{"rfilename": name} for name in files])
        return Response(json.dumps(tree if "/tree/" in request.path else about))


@pytest.fixture
def repository(tmp_path, monkeypatch):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    files = Repository()
    http = make_server("127.0.0.1", 0, files, threaded=True)
    threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
    url = f"http://127.0.0.1:{http.server_port}"
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "ENDPOINT", url)
    for module in (constants, file_download):  # older clients have a copy in the second
        monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
    assert file_download.hf_hub_url("a/b", "c").startswith(url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(hub, "revisions", {})
    files.push()
    yield files
    http.shutdown()


def commit_of(weights):
    return load_backbone(weights).model.bn1.bias[0].item()


@pytest.mark.parametrize("weights", ["hf:a/b", f"timm:{NAME}"])
def test_a_whole_copy_outlasts_a_failing_hub(repository, weights):
    repository.broken = "model.safetensors"
    with pytest.raises(SelfsupError, match=f"Cannot fetch {weights}"):
        load_backbone(weights)
    repository.broken = None
    assert commit_of(weights) == 1
    repository.push()
    for repository.broken in ("/api/", "model.safetensors", "model.safetensors"):
        hub.revisions.clear()  # as in a new process
        assert commit_of(weights) == 1
    repository.broken = None
    assert commit_of(weights) == 1
    hub.revisions.clear()
    assert commit_of(weights) == 2


def test_a_resumed_run_keeps_its_teacher(repository, splits, tmp_path):
    run = dict(recipe="distill", options={"model.teacher": "hf:a/b"}, val_interval=0)
    train_tiny(splits, tmp_path / "run", iters=1, **run)
    repository.push()
    hub.revisions.clear()
    train_tiny(splits, tmp_path / "run", iters=2, resume=True, **run)
    assert hub.revisions == {"a/b": "1" * 40}
    assert not list(tmp_path.glob(f"hub/*/snapshots/{repository.head}"))
