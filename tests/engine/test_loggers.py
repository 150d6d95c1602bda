"""Each logger is read back with its own library, from local files only."""

import http.server
import io
import json
import struct
import threading
from collections import defaultdict

import numpy as np
import pytest
from mmengine.hooks import Hook
from PIL import Image

import selfsup
from selfsup.engine import loggers
from selfsup.engine.loggers import TensorBoard, build_backends
from selfsup.errors import SelfsupError
from tests.tiny import train_tiny

RED = np.full((6, 8, 3), (255, 0, 0), np.uint8)


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for folder in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{folder}_DIR", str(tmp_path / "wandb-home"))
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)


def read_tensorboard(folder):
    """A reader gives {key: [(step, value)]} and {picture: [(step, top left pixel)]}."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder / "tensorboard"), {"images": 0}).Reload()
    scalars = {k: [(e.step, e.value) for e in events.Scalars(k)] for k in events.Tags()["scalars"]}
    return scalars, {
        key: [(e.step, corner(io.BytesIO(e.encoded_image_string))) for e in events.Images(key)]
        for key in events.Tags()["images"]
    }


def wandb_records(path):
    """W&B's log is LevelDB's: 32 KiB blocks of fragments, each with a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pending = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if -at % 32768 < 7:
            at += -at % 32768
        length, kind = struct.unpack_from("<HB", content, at + 4)
        pending += content[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def read_wandb(folder):
    import wandb

    wandb.teardown()
    scalars, pictures, ids = defaultdict(dict), defaultdict(list), set()
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=lambda p: p.stat().st_mtime):
        for record in wandb_records(path):
            ids |= {record.run.run_id} - {""}
            row = {(i.key, *i.nested_key): json.loads(i.value_json) for i in record.history.item}
            row = {tuple(filter(None, key)): value for key, value in row.items()}
            for (key, *rest), value in row.items():
                assert row[("_step",)] == row[("iter",)]
                if rest == ["path"]:
                    pictures[key].append((row[("iter",)], corner(path.parent / "files" / value)))
                elif not rest:
                    scalars[key][row[("iter",)]] = value
    assert len(ids) == 1
    return {key: sorted(points.items()) for key, points in scalars.items()}, pictures


def read_mlflow(folder):
    from mlflow import MlflowClient

    client = MlflowClient((folder / "mlflow/store").as_uri())
    (run,) = client.search_runs([client.get_experiment_by_name("selfsup").experiment_id])
    assert run.info.status == "FINISHED" and "model.type" in run.data.params
    scalars = {
        key: sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, key))
        for key in run.data.metrics
    }
    pictures = defaultdict(list)
    for path in folder.glob("mlflow/**/images/*.png"):
        name, _, step, *_ = path.name.replace("%", "+").split("+")
        pictures[name].append((int(step), corner(path)))
    return scalars, {name: sorted(found) for name, found in pictures.items()}


def corner(file):
    with Image.open(file) as image:
        return image.convert("RGB").getpixel((0, 0))


READERS = {"tensorboard": read_tensorboard, "wandb": read_wandb, "mlflow": read_mlflow}


@pytest.mark.parametrize("name", READERS)
def test_one_run_with_the_right_steps_across_a_resume(name, tmp_path, capfd):
    pytest.importorskip(name)
    (first,) = build_backends([name], tmp_path, "trial")
    first.add_config({"model": {"type": "SimCLR"}, "epochs": 2})
    first.add_image("views", RED, step=0)
    first.add_scalars({"val/knn_top1": 10, "val/class_top1_<a,b>": 1, "note": "text"}, step=0)
    for step in (5, 10, 15):
        first.add_scalars({"train/loss": np.float32(step / 2)}, step=step)
    first.close("interrupted")

    (second,) = build_backends([name], tmp_path, "trial")
    second.add_config({"model": {"type": "SimCLR"}, "epochs": 4})
    second.resume_after(10)
    second.add_scalars({"val/knn_top1": 20}, step=10)
    for step in (15, 20):
        second.add_scalars({"train/loss": step / 2}, step=step)
    second.add_scalars({"val/knn_top1": 30}, step=20)
    second.add_image("views", RED[..., ::-1], step=20)
    second.close()
    assert "warn" not in "".join(capfd.readouterr()).lower()

    scalars, pictures = READERS[name](tmp_path)
    assert scalars["train/loss"] == [(5, 2.5), (10, 5), (15, 7.5), (20, 10)]
    assert scalars["val/knn_top1"] == [(0, 10), (10, 20), (20, 30)]
    assert pictures == {"views": [(0, (255, 0, 0)), (20, (0, 0, 255))]}


def test_a_failing_logger_does_not_end_the_run(tmp_path, monkeypatch, capsys):
    pytest.importorskip("tensorboard")

    def full_disk(*arguments):
        raise OSError(28, "No space left on device")

    (backend,) = build_backends(["tensorboard", dict(type="TensorboardVisBackend")], tmp_path)
    monkeypatch.setattr(backend.experiment, "add_scalar", full_disk)
    for step in range(3):
        backend.add_scalar("loss", 1, step)
    backend.close()
    assert capsys.readouterr().out.count("Training goes on") == 1


def test_training_never_waits_for_a_server(splits, tmp_path, monkeypatch, capsys):
    pytest.importorskip("mlflow")
    released, asked = threading.Event(), threading.Event()

    class Away(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.set()
            released.wait(200)
            self.send_error(503)

        do_POST = do_GET

    class UntilAsked(Hook):
        def after_train(self, runner):
            assert asked.wait(100)

    monkeypatch.setattr(loggers, "_CLOSING_TIME", 0.1)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Away) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.server_port}")
        run = train_tiny(splits, tmp_path, loggers=["mlflow"], hooks=[UntilAsked()])
        said = capsys.readouterr().out
        released.set()
        server.shutdown()
    assert run.history[-1]["iter"] == 12 and "mlflow does not answer" in said


def test_mistakes_are_explained(tmp_path, monkeypatch):
    with pytest.raises(SelfsupError, match="Did you mean 'tensorboard'"):
        build_backends(["tensorbord"], tmp_path)
    monkeypatch.setattr(TensorBoard, "library", "not_installed")
    with pytest.raises(SelfsupError, match="pip install"):
        build_backends(["tensorboard"], tmp_path)


def test_a_real_run_reaches_every_logger_and_is_not_changed_by_them(tmp_path):
    for name in READERS:
        pytest.importorskip(name)
    rng = np.random.default_rng(0)
    for number in range(12):
        Image.fromarray(rng.integers(0, 255, (16, 16, 3), np.uint8)).save(
            tmp_path / f"{number}.png"
        )
    (tmp_path / "list.txt").write_text("".join(f"{number}.png\n" for number in range(12)))

    def train(folder, iters, loggers):
        options = dict(backbone="convnet", batch_size=4, workers=0, val_interval=2, resume=True)
        options.update(data=tmp_path / "list.txt", cfg_options={"report": False})
        return selfsup.train("simclr", work_dir=folder, iters=iters, loggers=loggers, **options)

    logged, plain = (
        [train(tmp_path / name, iters, loggers) for iters in (3, 5)][-1]
        for name, loggers in [("logged", list(READERS)), ("plain", [])]
    )
    assert logged.scores == plain.scores
    for read in READERS.values():
        scalars, pictures = read(logged.work_dir)
        for key in ("train/loss", "val/rankme"):
            expected = [
                (row["iter"], pytest.approx(row[key])) for row in logged.history if key in row
            ]
            assert scalars[key] == expected
        assert [step for step, _ in pictures["views"]] == [0]
        assert [step for step, _ in pictures["neighbours"]] == [0, 2, 3, 4, 5]
