"""TensorRT 10 and 11. Device memory and streams come from torch."""

from __future__ import annotations

import json
import math
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from selfsup.deploy import libraries
from selfsup.deploy.runtimes.base import Arrays, Runtime, RuntimeOptions, Usage
from selfsup.deploy.runtimes.tensorrt_engine import build_engine, cache_path
from selfsup.errors import SelfsupError
from selfsup.tasks.ports import Port, Signature

# Words for each type in the engine inspector's text. "bfloat16" must be tried before "float".
_TYPE_WORDS = {
    "int8": ("int8",),
    "fp8": ("fp8",),
    "bf16": ("bf16", "bfloat"),
    "fp16": ("fp16", "half", "float16"),
    "fp32": ("fp32", "float"),
}


class TensorRtRuntime(Runtime):
    """Runs an `.engine` file, or an ONNX model through an engine that is built once."""

    def __init__(self, path: Path, signature: Signature | None, options: RuntimeOptions) -> None:
        if options.device != "cuda":
            raise SelfsupError(f"TensorRT runs on cuda, not on {options.device}. Omit --device.")
        if options.precision == "bf16":
            raise SelfsupError("TensorRT engines are built in fp32, fp16 or int8 here, not bf16.")
        self._trt = trt = libraries.tensorrt()
        import torch

        from selfsup.deploy.runtimes.eager import cuda_device

        self._torch, self._device = torch, cuda_device(options.device_id)
        self._stream = torch.cuda.Stream(self._device)  # also starts CUDA, which TensorRT shares
        self.version, self._path, self._options = trt.__version__, path, options
        self._logger = trt.Logger(trt.Logger.ERROR)
        trt.init_libnvinfer_plugins(self._logger, "")  # RoiAlign is one
        self._runtime = trt.Runtime(self._logger)  # must outlive the engine
        self._engine = self._load(path) if signature is None else self._load_or_build(path)
        if self._engine is None:
            raise SelfsupError(
                f"TensorRT {self.version} cannot load {path}. An engine fits only the GPU and "
                "the TensorRT version that built it: pass the ONNX model to build a new one."
            )
        self._context = self._engine.create_execution_context()
        if self._context is None:
            raise SelfsupError(f"Not enough GPU memory for {path}. Lower --batch-size.")
        self._names = [self._engine.get_tensor_name(i) for i in range(self._engine.num_io_tensors)]
        self.signature = self._read_signature(signature)
        self._buffers: dict[str, Any] = {}
        self._allocator = _output_allocator(trt, torch, self._device)
        self._shapes: dict[str, tuple[int, ...]] = {}

    def _load(self, path: Path) -> Any:
        try:
            return self._runtime.deserialize_cuda_engine(path.read_bytes())
        except OSError as error:
            raise SelfsupError(f"Cannot read {path}: {error.strerror}.") from error

    def _load_or_build(self, model: Path) -> Any:
        gpu = self._torch.cuda.get_device_properties(self._device)
        platform = f"{gpu.name} sm{gpu.major}{gpu.minor} {self.version}"
        self.engine_path = cache_path(model, self._options, platform)
        engine = self._load(self.engine_path) if self.engine_path.is_file() else None
        if engine is None:  # not built yet, or damaged
            build_engine(self._trt, self._logger, model, self._options, self.engine_path)
            engine = self._load(self.engine_path)
        return engine

    def _read_signature(self, known: Signature | None) -> Signature:
        inputs: list[Port] = []
        outputs: list[Port] = []
        for name in self._names:
            shape = tuple(n if n >= 0 else None for n in self._engine.get_tensor_shape(name))
            dtype = np.dtype(self._trt.nptype(self._engine.get_tensor_dtype(name))).name
            is_input = self._engine.get_tensor_mode(name) == self._trt.TensorIOMode.INPUT
            (inputs if is_input else outputs).append(Port(name, shape, dtype))
        return Signature(tuple(inputs), tuple(outputs), known.precision if known else "unknown")

    def stage(self, inputs: Arrays) -> None:
        shapes = {name: array.shape for name, array in inputs.items()}
        if shapes != self._shapes:
            self._bind(shapes)
        with self._torch.cuda.stream(self._stream):
            for name, array in inputs.items():
                self._buffers[name].copy_(self._torch.from_numpy(array))
        self._stream.synchronize()

    def _bind(self, shapes: dict[str, tuple[int, ...]]) -> None:
        self._shapes = {}
        for name, shape in shapes.items():
            if not self._context.set_input_shape(name, shape):
                low, _, high = self._engine.get_tensor_profile_shape(name, 0)
                raise SelfsupError(
                    f"The engine takes '{name}' from {tuple(low)} to {tuple(high)}, not {shape}. "
                    "Change --batch-size or --image-size, or pass the ONNX model."
                )
        self._buffers = {}
        for port in self.signature.inputs + self.signature.outputs:
            shape = tuple(self._context.get_tensor_shape(port.name))
            if -1 in shape:  # it depends on the data, so TensorRT asks for memory as it runs
                self._context.set_output_allocator(port.name, self._allocator)
                continue
            dtype = getattr(self._torch, port.dtype)
            # Never empty: TensorRT refuses a null address even for no elements.
            memory = self._torch.empty(max(math.prod(shape), 1), dtype=dtype, device=self._device)
            self._context.set_tensor_address(port.name, memory.data_ptr())
            self._buffers[port.name] = memory[: math.prod(shape)].view(shape)
        self._addresses = [self._context.get_tensor_address(name) or 0 for name in self._names]
        self._shapes = shapes

    def execute(self) -> None:
        if self._options.stream:
            done = self._context.execute_async_v3(self._stream.cuda_stream)
            self._stream.synchronize()
        else:
            done = self._context.execute_v2(self._addresses)
        if not done:
            raise SelfsupError(f"TensorRT cannot run {self._path}; its reasons are above.")

    def fetch(self) -> dict[str, Any]:
        outputs = {}
        for port in self.signature.outputs:
            tensor = self._buffers.get(port.name)
            if tensor is None:
                tensor = self._allocator.result(port.name, getattr(self._torch, port.dtype))
            outputs[port.name] = tensor.cpu().numpy()
        return outputs

    def usage(self) -> Usage:
        inspector = self._engine.create_engine_inspector()
        inspector.execution_context = self._context  # for the types of dynamically shaped tensors
        report = inspector.get_engine_information(self._trt.LayerInformationFormat.JSON)
        layers = layer_precisions(json.loads(report))
        if self._options.precision == "auto":
            layers["tf32"] = layers.pop("fp32", 0)
        return Usage(f"TensorRT cuda:{self._options.device_id}", layers)


def layer_precisions(report: dict[str, Any]) -> Counter[str]:
    """Layers by the type of their first input, or of their weights where that is not known.

    An engine built without details yields none.
    """
    layers: Counter[str] = Counter()
    for layer in report.get("Layers", ()):
        if not isinstance(layer, dict) or layer.get("LayerType") in ("Reformat", "NoOp"):
            continue
        first = (layer.get("Inputs") or [{}])[0]
        # One field, "Format/Datatype", in TensorRT 10; split in two in 11.
        text = " ".join(str(value) for key, value in first.items() if "datatype" in key.lower())
        if "N/A" in text:
            text = str(layer.get("Weights", {}).get("Type"))
        for name, words in _TYPE_WORDS.items():
            if any(word in text.lower() for word in words):
                layers[name] += 1
                break
    return layers


def _output_allocator(trt: Any, torch: Any, device: Any) -> Any:
    class Allocator(trt.IOutputAllocator):
        def __init__(self) -> None:
            trt.IOutputAllocator.__init__(self)
            self.memory: dict[str, Any] = {}
            self.shapes: dict[str, tuple[int, ...]] = {}

        def reallocate_output(self, name: str, memory: Any, size: int, alignment: int) -> int:
            if name not in self.memory or len(self.memory[name]) < size:
                # torch aligns to 512 bytes, which covers what TensorRT asks for.
                self.memory[name] = torch.empty(max(size, 8), dtype=torch.uint8, device=device)
            return self.memory[name].data_ptr()

        def reallocate_output_async(
            self, name: str, memory: Any, size: int, alignment: int, stream: Any
        ) -> int:
            return self.reallocate_output(name, memory, size, alignment)

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shapes[name] = tuple(shape)

        def result(self, name: str, dtype: Any) -> Any:
            shape = self.shapes[name]
            if not math.prod(shape):
                return torch.empty(shape, dtype=dtype)
            return self.memory[name][: math.prod(shape) * dtype.itemsize].view(dtype).view(shape)

    return Allocator()
