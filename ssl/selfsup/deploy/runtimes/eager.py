"""torch itself, as the baseline: eager, channels-last, with BatchNorm folded."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from selfsup.deploy.runtimes.base import Arrays, Runtime, RuntimeOptions, Usage
from selfsup.errors import SelfsupError
from selfsup.models.fuse import for_inference
from selfsup.tasks.base import task_of
from selfsup.tasks.loaded import as_arrays, free_signature
from selfsup.tasks.ports import INPUT

_TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def cuda_device(index: int) -> torch.device:
    """CUDA device `index`, made the current one."""
    if not torch.cuda.is_available():
        raise SelfsupError(
            "torch finds no CUDA device. Install an NVIDIA driver and a CUDA build of torch."
        )
    if index >= torch.cuda.device_count():
        raise SelfsupError(f"There is no cuda:{index}, only {torch.cuda.device_count()} GPU(s).")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


class TorchRuntime(Runtime):
    """Sets torch's threads and TF32 switches for the whole process."""

    def __init__(self, model: nn.Module, options: RuntimeOptions) -> None:
        if options.device not in ("cpu", "cuda"):
            raise SelfsupError(f"torch runs on cpu or cuda here, not on {options.device}.")
        if options.precision == "int8":
            raise SelfsupError("torch has no int8 mode here. Use onnxruntime or openvino.")
        self.version = str(torch.__version__)
        on_gpu = options.device == "cuda"
        self._device = cuda_device(options.device_id) if on_gpu else torch.device("cpu")
        if options.threads:
            torch.set_num_threads(options.threads)
        self._tf32 = on_gpu and options.precision == "auto"
        if on_gpu:  # cuDNN uses TF32 unless told not to
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = self._tf32
        self._dtype = _TYPES.get(options.precision or "", torch.float32)
        self._model = for_inference(model).to(self._device)
        task = task_of(model)
        self._graph, self.signature = task.graph(self._model), free_signature(task.describe(model))

    def _wait(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def stage(self, inputs: Arrays) -> None:
        images = torch.from_numpy(inputs[INPUT])
        self._arguments = self._graph.eager_arguments(images)
        self._images = images.to(self._device, memory_format=torch.channels_last)
        self._wait()

    @torch.inference_mode()
    def execute(self) -> None:
        with torch.autocast(self._device.type, self._dtype, enabled=self._dtype != torch.float32):
            self._outputs = self._graph.eager(self._images, **self._arguments)
        self._wait()

    def fetch(self) -> dict[str, Any]:
        return as_arrays(self._outputs)

    def usage(self) -> Usage:
        layers: Counter[str] = Counter()
        names = {dtype: name for name, dtype in _TYPES.items()}
        if self._tf32:
            names[torch.float32] = "tf32"

        def note(module: nn.Module, inputs: Any, output: Tensor) -> None:
            layers[names.get(output.dtype, str(output.dtype))] += 1

        weighted = nn.Conv2d | nn.ConvTranspose2d | nn.Linear
        modules = [module for module in self._model.modules() if isinstance(module, weighted)]
        hooks = [module.register_forward_hook(note) for module in modules]
        self.execute()
        for hook in hooks:
            hook.remove()
        return Usage(str(self._device), layers)
