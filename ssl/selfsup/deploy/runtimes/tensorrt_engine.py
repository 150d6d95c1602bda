"""Building TensorRT engines from ONNX, and keeping them for the next run.

Networks are strongly typed, as TensorRT 11 demands and 10 allows: precision lives in the graph.
"""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Any

from selfsup.data.store.cache_folder import cache_root
from selfsup.deploy.runtimes.base import RuntimeOptions
from selfsup.errors import SelfsupError
from selfsup.storage.atomic import atomic_path


def cache_path(model: Path, options: RuntimeOptions, platform: str) -> Path:
    """Where the engine for this model, shape range and `platform` (GPU and version) is kept."""
    digest = hashlib.sha256()
    settings = [platform, sorted(options.shapes.items()), options.precision == "auto"]
    digest.update(json.dumps(settings).encode())
    # Large models keep their weights in a second file, by convention under one of these names.
    for path in (model, Path(f"{model}.data"), Path(f"{model}_data")):
        if path.is_file():
            with path.open("rb") as file:
                while block := file.read(1 << 20):
                    digest.update(block)
    return cache_root() / "tensorrt" / f"{digest.hexdigest()[:32]}.engine"


def build_engine(trt: Any, logger: Any, model: Path, options: RuntimeOptions, out: Path) -> None:
    builder = trt.Builder(logger)
    typed = getattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)  # 11 ignores it
    network = builder.create_network(0 if typed is None else 1 << int(typed))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(model)):
        reasons = "; ".join(str(parser.get_error(i)) for i in range(min(parser.num_errors, 3)))
        raise SelfsupError(
            f"TensorRT cannot read {model}: {reasons}. Export an int8 model with --symmetric; "
            "for a detector, try --fixed-size or --no-postprocess."
        )
    config = builder.create_builder_config()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # keeps each layer's precision
    if options.precision != "auto" and hasattr(trt.BuilderFlag, "TF32"):
        config.clear_flag(trt.BuilderFlag.TF32)  # on by default, and not fp32
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    dynamic = [tensor.name for tensor in inputs if -1 in tuple(tensor.shape)]
    if dynamic:
        profile = builder.create_optimization_profile()
        for name in dynamic:
            if name not in options.shapes:
                raise SelfsupError(f"TensorRT needs a range of shapes for the input '{name}'.")
            profile.set_shape(name, *options.shapes[name])
        config.add_optimization_profile(profile)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise SelfsupError(
            f"TensorRT could not build an engine from {model}; its reasons are above. "
            "For a detector, try an export with --fixed-size or --no-postprocess."
        )
    with atomic_path(out) as scratch, scratch.open("wb") as file:
        file.write(plan)
