"""OpenVINO, on the CPU or on Intel's GPUs and NPUs."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any

from selfsup.deploy import libraries
from selfsup.deploy.runtimes.base import Arrays, Runtime, RuntimeOptions, Usage, brief
from selfsup.errors import SelfsupError
from selfsup.tasks.ports import Signature

_HINTS = {"fp32": "f32", "fp16": "f16", "bf16": "bf16", "int8": "f32"}
_PRECISIONS = {"f32": "fp32", "f16": "fp16", "bf16": "bf16", "i8": "int8", "u8": "int8"}
_WEIGHTED = {"convolution", "deconvolution", "fullyconnected", "matmul", "gemm"}


class OpenVinoRuntime(Runtime):
    def __init__(self, path: Path, signature: Signature, options: RuntimeOptions) -> None:
        self._ov = ov = libraries.openvino()
        self.version, self.signature, self._path = ov.__version__.split("-")[0], signature, path
        core = libraries.openvino_core()
        device = _device_name(core, options)
        settings: dict[str, Any] = {"PERFORMANCE_HINT": "LATENCY"}
        if options.precision != "auto" and options.device != "npu":
            # Left alone, OpenVINO runs fp32 models in bf16 or fp16 wherever the hardware can.
            precision = options.precision or signature.precision
            abilities = core.get_property(device, "OPTIMIZATION_CAPABILITIES")
            # Asked for fp16 where there is none, it would take the coarser bf16.
            hint = _HINTS[precision] if precision.upper() in abilities else "f32"
            settings["INFERENCE_PRECISION_HINT"] = hint
        if options.threads and options.device == "cpu":
            settings["INFERENCE_NUM_THREADS"] = options.threads
        try:
            model = core.read_model(str(path))
            if options.shapes:  # it picks faster kernels for dimensions that it knows
                model.reshape(
                    {
                        name: ov.PartialShape([a if a == b else -1 for a, b in zip(low, high)])
                        for name, (low, _, high) in options.shapes.items()
                    }
                )
            self._compiled = core.compile_model(model, device, settings)
        except Exception as error:  # its front end raises types that share no base
            raise SelfsupError(f"OpenVINO cannot load {path}: {brief(error)}") from error
        used = self._compiled.get_property("EXECUTION_DEVICES")
        self._provider = used if isinstance(used, str) else ",".join(used)
        if not self._provider.startswith(options.device.upper()):
            raise SelfsupError(f"OpenVINO fell back from {device} to {self._provider}.")
        self.request = self._compiled.create_infer_request()

    def stage(self, inputs: Arrays) -> None:
        self._inputs = inputs  # the tensors below borrow this memory
        for name, array in inputs.items():
            self.request.set_tensor(name, self._ov.Tensor(array, shared_memory=True))

    def execute(self) -> None:
        try:
            self.request.infer(share_outputs=True)
        except RuntimeError as error:
            raise SelfsupError(f"OpenVINO cannot run {self._path}: {brief(error)}") from error

    def fetch(self) -> dict[str, Any]:
        return {
            port.name: self.request.get_output_tensor(index).data.copy()
            for index, port in enumerate(self.signature.outputs)
        }

    def usage(self) -> Usage:
        layers: Counter[str] = Counter()
        if not self._provider.startswith("NPU"):  # an NPU does not expose its graph
            for node in self._compiled.get_runtime_model().get_ordered_ops():
                facts = node.get_rt_info()
                if facts["layerType"].astype(str).lower() in _WEIGHTED:
                    name = facts["runtimePrecision"].astype(str).lower()
                    layers[_PRECISIONS.get(name, name)] += 1
        if not layers:
            hint = self._compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
            layers[_PRECISIONS.get(hint, hint)] = 1
        return Usage(self._provider, layers)


def _device_name(core: Any, options: RuntimeOptions) -> str:
    if options.device == "cpu":
        return "CPU"
    if options.device == "cuda":
        raise SelfsupError(
            "OpenVINO does not run on CUDA. Use --device cpu, or gpu or npu for Intel's; for an "
            "NVIDIA GPU use --backend tensorrt, or onnxruntime with onnxruntime-gpu installed."
        )
    kind = options.device.upper()
    names = [f"{kind}.{options.device_id}"] + ([kind] if options.device_id == 0 else [])
    for name in names:
        if name in core.available_devices:
            return name
    raise SelfsupError(
        f"OpenVINO finds no {names[0]}, only {', '.join(core.available_devices)}. "
        f"Install Intel's {kind} driver, or use --device cpu."
    )
