"""Downloading pretrained weights, from timm and from Hugging Face repositories."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from selfsup.backbones.timm_model import import_timm, timm_config
from selfsup.console import warn_once
from selfsup.errors import SelfsupError, missing_extra
from selfsup.storage.weights import Weights
from selfsup.weights.repository import WEIGHT_FILES, read_state, timm_weights

# The commit at which each repository was first opened. A run saves these, and so goes on with the
# same teacher when it is resumed.
revisions: dict[str, str] = {}


def _client() -> Any:
    try:
        import huggingface_hub.utils
    except ModuleNotFoundError as error:
        raise missing_extra("huggingface_hub", "timm") from error
    return huggingface_hub


@contextlib.contextmanager
def _downloading(source: str) -> Iterator[None]:
    """Quiet the clients, except for progress bars on a terminal, and shorten their errors."""
    utils = _client().utils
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
    loaded = {}
    if config.get("hf_hub_id") and not config.get("hf_hub_filename"):
        loaded["state_dict"] = read_state(download(config["hf_hub_id"], source))
    with _downloading(source):
        model = import_timm().create_model(
            name, pretrained=True, pretrained_cfg_overlay=loaded, num_classes=0
        )
    return timm_weights(name.partition(".")[0], {}, dict(model.state_dict()), config, source)


def download(repository: str, source: str | None = None) -> Path:
    """The weights file of `OWNER/NAME` or `OWNER/NAME@REVISION`, with its configs beside it."""
    source = source or f"hf:{repository}"
    name, _, asked = repository.partition("@")
    revision = revisions.get(repository) or asked or None
    try:
        file = _weights_file(name, revision, source)
    except SelfsupError:
        if (cached := _cached_file(name, revision, source)) is None:
            raise
        file = cached
        warn_once(f"The hub did not serve {source}, so a cached copy is used: {file.parent}")
    revisions[repository] = file.parent.name
    return file


def _cached_file(name: str, revision: str | None, source: str) -> Path | None:
    """Of the newest whole copy. A failed update leaves `main` pointing at an unfinished one."""
    home = Path(_client().constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    named = {ref.read_text() for ref in home.glob("refs/**/*") if ref.is_file()}
    copies = sorted(home.glob("snapshots/*"), key=lambda copy: -copy.stat().st_mtime)
    earlier = [copy.name for copy in copies if copy.name not in named]
    for commit in [revision] if revision else [None, *earlier]:
        with contextlib.suppress(SelfsupError):
            return _weights_file(name, commit, source, offline=True)
    return None


def _weights_file(name: str, revision: str | None, source: str, offline: bool = False) -> Path:
    for pattern in ("model*.safetensors*", "pytorch_model*.bin*"):  # with shards and their index
        wanted = ["config.json", "preprocessor_config.json"]
        wanted += [pattern.replace("*", infix, 1) for infix in ("", "-*-of-*")]
        with _downloading(source):
            folder = _client().snapshot_download(
                name, revision=revision, allow_patterns=wanted, local_files_only=offline
            )
        for file in WEIGHT_FILES:
            if Path(folder, file).is_file():
                return Path(folder, file)
    raise SelfsupError(f"{source} has neither model.safetensors nor pytorch_model.bin.")
