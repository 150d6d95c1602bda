"""ONNX Runtime, on the CPU or through its CUDA provider."""

from __future__ import annotations

import json
import tempfile
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from selfsup.deploy import libraries
from selfsup.deploy.runtimes.base import Arrays, Runtime, RuntimeOptions, Usage, brief
from selfsup.errors import SelfsupError
from selfsup.tasks.ports import Signature

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_PRECISIONS = {
    "float": "fp32",
    "float16": "fp16",
    "bfloat16": "bf16",
    "int8": "int8",
    "uint8": "int8",
}


class OnnxRuntime(Runtime):
    def __init__(self, path: Path, signature: Signature, options: RuntimeOptions) -> None:
        self._ort = libraries.onnxruntime()
        self.version, self.signature = self._ort.__version__, signature
        self._path, self._options = path, options
        self._on_gpu = options.device == "cuda"
        if options.device not in ("cpu", "cuda"):
            raise SelfsupError(f"ONNX Runtime runs on cpu or cuda, not on {options.device}.")
        if options.precision == "bf16":
            raise SelfsupError("ONNX Runtime has no bf16 mode. Use fp32, fp16 or int8.")
        if self._on_gpu:
            if _CUDA not in self._ort.get_available_providers():
                raise SelfsupError(
                    "This ONNX Runtime has no CUDA provider. "
                    "Run: pip uninstall onnxruntime && pip install onnxruntime-gpu"
                )
            if hasattr(self._ort, "preload_dlls"):  # from 1.21 on
                self._ort.preload_dlls()  # finds the CUDA and cuDNN that came with torch
        self.session = self._open()
        self._names = [port.name for port in self.session.get_outputs()]
        self._inputs: Arrays = {}
        self._outputs: list[Any] = []

    def _open(self, profile: Path | None = None) -> Any:
        settings = self._ort.SessionOptions()
        settings.log_severity_level = 4  # failures reach the caller as exceptions
        settings.intra_op_num_threads = self._options.threads or 0
        if profile is not None:
            settings.enable_profiling, settings.profile_file_prefix = True, str(profile)
        providers: list[Any] = [_CPU]
        if self._on_gpu:
            tf32 = int(self._options.precision == "auto")
            providers.insert(0, (_CUDA, {"device_id": self._options.device_id, "use_tf32": tf32}))
        try:
            session = self._ort.InferenceSession(str(self._path), settings, providers=providers)
        except Exception as error:  # its error types share no base
            raise SelfsupError(f"ONNX Runtime cannot load {self._path}: {brief(error)}") from error
        session.disable_fallback()
        if self._on_gpu and session.get_providers()[0] != _CUDA:
            raise SelfsupError(
                f"ONNX Runtime could not start cuda:{self._options.device_id} and fell back to "
                "the CPU. Check the device id, and install the CUDA and cuDNN versions that "
                f"onnxruntime-gpu {self.version} needs."
            )
        return session

    def stage(self, inputs: Arrays) -> None:
        self._inputs = inputs
        if self._on_gpu:
            device_id = self._options.device_id
            self._binding = self.session.io_binding()
            self._staged = {
                name: self._ort.OrtValue.ortvalue_from_numpy(array, "cuda", device_id)
                for name, array in inputs.items()
            }
            for name, value in self._staged.items():
                self._binding.bind_ortvalue_input(name, value)
            for name in self._names:
                self._binding.bind_output(name, "cuda", device_id)
            self._binding.synchronize_inputs()

    def execute(self) -> None:
        try:
            if self._on_gpu:
                self.session.run_with_iobinding(self._binding)
                self._binding.synchronize_outputs()
            else:
                self._outputs = self.session.run(self._names, self._inputs)
        except Exception as error:
            raise SelfsupError(f"ONNX Runtime cannot run {self._path}: {brief(error)}") from error

    def fetch(self) -> dict[str, Any]:
        outputs = self._binding.copy_outputs_to_cpu() if self._on_gpu else self._outputs
        return dict(zip(self._names, outputs))

    def usage(self) -> Usage:
        # Only a profile tells where each node ran and on which type. It gets its own session,
        # so that the timed one never pays for profiling.
        with tempfile.TemporaryDirectory() as folder:
            session = self._open(Path(folder, "profile"))
            session.run(self._names, self._inputs)
            events = json.loads(Path(session.end_profiling()).read_text())
        usage = read_profile(events, _CUDA if self._on_gpu else _CPU)
        if self._on_gpu and self._options.precision == "auto":
            usage.layers["tf32"] = usage.layers.pop("fp32", 0)
        return usage


def read_profile(events: Iterable[dict[str, Any]], provider: str) -> Usage:
    """The precisions of the weighted layers. One that did not run on `provider` is an error."""
    nodes = [event["args"] for event in events if event.get("args", {}).get("provider")]
    weighted = [n for n in nodes if any(op in n["op_name"] for op in ("Conv", "Gemm", "MatMul"))]
    on_cpu = Counter(node["op_name"] for node in weighted if node["provider"] != provider)
    if on_cpu:
        listed = ", ".join(f"{count} {name}" for name, count in on_cpu.items())
        raise SelfsupError(
            f"ONNX Runtime fell back to the CPU for {listed}. Use --device cpu, or an export "
            "in fp32 or fp16."
        )
    layers: Counter[str] = Counter()
    for node in weighted or nodes:
        types = [name for entry in node.get("input_type_shape", ()) for name in entry]
        if types and types[0] in _PRECISIONS:
            dynamic = node["op_name"].startswith("DynamicQuantize")
            layers["int8" if dynamic else _PRECISIONS[types[0]]] += 1
    return Usage(provider, layers)
