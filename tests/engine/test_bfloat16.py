"""What computes in bfloat16 on a CPU that has it. Any other CPU emulates it."""

import torch
from torch.nn.modules.module import register_module_forward_hook

import selfsup
from selfsup.ops.precision import forward_precision
from selfsup.tasks.features.validation import FeaturePass
from tests.tiny import train_tiny, write_splits


def test_training_and_selecting_use_it_and_embedding_does_not(tmp_path, monkeypatch):
    monkeypatch.setenv("SELFSUP_BFLOAT16", "1")
    data, run = write_splits(tmp_path / "data", train=(4, 4, 4), val=(1, 1, 1)), tmp_path / "run"

    def types_in(command, *arguments, **options):
        found = set()

        def note(module, _, output):
            if isinstance(module, torch.nn.Conv2d):
                found.add(output.dtype)

        with register_module_forward_hook(note):
            command(*arguments, **options)
        return found

    quick = dict(iters=1, batch_size=4, options={"custom_hooks": []})
    assert torch.bfloat16 in types_in(train_tiny, data, run, **quick)
    assert types_in(selfsup.select, run, data / "train", count=2, workers=0) == {torch.bfloat16}
    assert types_in(selfsup.embed, run, data / "train", workers=0) == {torch.float32}


def test_only_the_first_and_last_validation_keep_fp32(splits, tmp_path, monkeypatch):
    monkeypatch.setenv("SELFSUP_BFLOAT16", "1")
    features, in_bfloat16 = FeaturePass.run, []

    def run(*arguments):
        with forward_precision():
            in_bfloat16.append(torch.is_autocast_enabled("cpu"))
        return features(*arguments)

    monkeypatch.setattr(FeaturePass, "run", run)
    train_tiny(splits, tmp_path, epochs=3, val_interval=1)
    assert in_bfloat16 == [False, True, True, False]
