"""Downloading pretrained weights, from timm and from Hugging Face repositories."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Iterator
from pathlib import Path

from selfsup.backbones.timm_model import import_timm, timm_config
from selfsup.errors import SelfsupError, missing_extra
from selfsup.storage.weights import Weights
from selfsup.weights.repository import WEIGHT_FILES, from_repository, timm_weights


@contextlib.contextmanager
def _downloading(source: str) -> Iterator[None]:
    """Quiet the clients, except for progress bars on a terminal, and shorten their errors."""
    from huggingface_hub import utils

    hide_bars = not (sys.stderr.isatty() or utils.are_progress_bars_disabled())
    if hide_bars:
        utils.disable_progress_bars()
    loggers = [logging.getLogger(name) for name in ("huggingface_hub", "timm")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.ERROR)
    try:
        yield
    except SelfsupError:
        raise
    except Exception as error:  # the HTTP client, and so its errors, differ between releases
        if any(isinstance(one, utils.GatedRepoError) for one in (error, error.__cause__)):
            raise SelfsupError(
                f"{source} is gated. Log in with `hf auth login` or HF_TOKEN, as an account that "
                "has accepted the terms on the model's page."
            ) from error
        reason = (str(error).strip() or type(error).__name__).splitlines()[0][:200]
        raise SelfsupError(
            f"Cannot fetch {source}: {reason} Check the name and the connection, log in if it "
            "is private, or download the weights and pass their path."
        ) from error
    finally:
        if hide_bars:
            utils.enable_progress_bars()
        for logger, level in zip(loggers, levels):
            logger.setLevel(level)


def from_timm(name: str) -> Weights:
    source, config = f"timm:{name}", timm_config(name)
    if not any(config.get(key) for key in ("hf_hub_id", "url")):
        raise SelfsupError(f"timm has no pretrained weights for '{name}'. Use random:{source}.")
    with _downloading(source):
        model = import_timm().create_model(name, pretrained=True, num_classes=0)
    return timm_weights(name.partition(".")[0], {}, dict(model.state_dict()), config, source)


def from_hub(repository: str) -> Weights:
    """`OWNER/NAME` or `OWNER/NAME@REVISION`."""
    try:
        from huggingface_hub import snapshot_download
    except ModuleNotFoundError as error:
        raise missing_extra("huggingface_hub", "timm") from error
    source = f"hf:{repository}"
    name, _, revision = repository.partition("@")
    for pattern in ("model*.safetensors*", "pytorch_model*.bin*"):  # with shards and their index
        wanted = ["config.json", "preprocessor_config.json"]
        wanted += [pattern.replace("*", infix, 1) for infix in ("", "-*-of-*")]
        with _downloading(source):
            folder = Path(snapshot_download(name, revision=revision or None, allow_patterns=wanted))
        for file in WEIGHT_FILES:
            if (folder / file).is_file():
                return from_repository(folder / file, source)
    raise SelfsupError(f"{source} has neither model.safetensors nor pytorch_model.bin.")
