"""TensorRT's calls as its documentation gives them, served by ONNX Runtime on host memory.

This exercises our buffers, addresses and cache without a GPU. It says nothing about TensorRT.
"""

import ctypes
import json
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from selfsup.deploy import libraries
from selfsup.deploy.runtimes import eager
from selfsup.deploy.signature import read_signature


class Engine:
    """An engine with one input and one output, and its execution context too."""

    num_io_tensors = 2

    def __init__(self, plan):
        path, self.range = json.loads(plan)
        signature = read_signature(Path(path))
        self.input, self.output = signature.inputs[0], signature.outputs[0]
        self.ports = {port.name: port for port in (self.input, self.output)}
        self.session = libraries.onnxruntime().InferenceSession(path)
        self.shape, self.addresses, self.allocator = None, {}, None

    def create_execution_context(self):
        return self

    def get_tensor_name(self, index):
        return list(self.ports)[index]

    def get_tensor_dtype(self, name):
        return self.ports[name].dtype

    def get_tensor_mode(self, name):
        return "input" if name == self.input.name else "output"

    def get_tensor_shape(self, name):
        batch, *rest = self.ports[name].shape
        return [n or -1 for n in (batch or (self.shape and self.shape[0]), *rest)]

    def get_tensor_profile_shape(self, name, profile):
        return self.range

    def set_input_shape(self, name, shape):
        self.shape = shape
        return not self.range or self.range[0][0] <= shape[0] <= self.range[2][0]

    def set_tensor_address(self, name, address):
        self.addresses[name] = address

    def get_tensor_address(self, name):
        return self.addresses.get(name)

    def set_output_allocator(self, name, allocator):
        self.allocator = allocator

    def execute_async_v3(self, stream):
        return self.execute_v2([self.addresses.get(name) for name in self.ports])

    def execute_v2(self, addresses):
        source, target = addresses
        values = np.empty(self.shape, self.input.dtype)
        ctypes.memmove(values.ctypes.data, source, values.nbytes)
        (result,) = self.session.run(None, {self.input.name: values})
        if self.allocator is not None:
            name = self.output.name
            target = self.allocator.reallocate_output_async(name, None, result.nbytes, 256, 0)
            self.allocator.notify_shape(name, result.shape)
        ctypes.memmove(target, result.ctypes.data, result.nbytes)
        return True


def install(monkeypatch):
    trt = mock.MagicMock(__version__="11.0.0", IOutputAllocator=object, nptype=np.dtype)
    trt.TensorIOMode.INPUT = "input"
    trt.Runtime().deserialize_cuda_engine = Engine
    builder, plan = trt.Builder(), [None, None]

    def parse(path):
        port = read_signature(Path(path)).inputs[0]
        network = builder.create_network()
        network.num_inputs, plan[0] = 1, path
        shape = [n or -1 for n in port.shape]
        network.get_input.return_value = SimpleNamespace(name=port.name, shape=shape)
        return True

    def set_shape(name, *shapes):
        plan[1] = shapes

    trt.OnnxParser().parse_from_file = parse
    builder.create_optimization_profile().set_shape = set_shape
    builder.build_serialized_network = lambda network, config: json.dumps(plan).encode()
    trt.__spec__ = mock.Mock()
    monkeypatch.setitem(sys.modules, "tensorrt", trt)
    monkeypatch.setattr(eager, "cuda_device", lambda index: torch.device("cpu"))
    gpu = SimpleNamespace(name="stand-in", major=0, minor=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    for name in ("Stream", "stream"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
