"""How a model is spread over processes: not at all, copied (DDP) or sharded (FSDP2)."""

from __future__ import annotations

import contextlib
import copy
import inspect
import os
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from mmengine.model import MMDistributedDataParallel
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from selfsup.engine.blocks import StepPatches, blocks
from selfsup.errors import SelfsupError, suggest
from selfsup.models.model import Model
from selfsup.ops import ranks, shards
from selfsup.ops.device import map_tensors
from selfsup.ops.distributed import from_first_process, rank, world_size
from selfsup.ops.sync_norm import convert_sync_batchnorm


class Strategy:
    """Training in one process, and the base class of the other strategies.

    Checkpoints hold whole tensors whatever the strategy, so any of them resumes any other's run.

    Attributes:
        module: The model without a wrapper.
        model: What a step calls.
        sharded: Whether each process holds only a part of the parameters.
    """

    sharded = False

    def __init__(self, module: Model, config: Mapping[str, Any], device: torch.device) -> None:
        self.module, self.config, self.device = module, config, device
        if config["sync_bn"]:
            convert_sync_batchnorm(module, device)
        self.model = self._wrap()
        recompute = config.get("activation_checkpointing", False)
        self._patches = StepPatches(module, config["compile"], recompute, by_block=self.sharded)

    def _wrap(self) -> nn.Module:
        return self.module.to(self.device, memory_format=torch.channels_last)

    def forward(self, synchronise: bool) -> contextlib.AbstractContextManager[None]:
        """Around a forward pass. `synchronise`: its gradients complete an optimiser step."""
        return self._patches.applied()

    def gather(self, content: dict[str, Any]) -> dict[str, Any]:
        """`content` with whole tensors on the first process. All processes call this."""
        return content

    def scatter(self, checkpoint: Mapping[str, Any]) -> Mapping[str, Any]:
        """`checkpoint` with each set of the model's weights divided as the model's own are."""
        return checkpoint

    def inference_model(self) -> Model:
        """The model with whole weights, to be run outside a step. All processes call this."""
        return self.module


class Replicated(Strategy):
    """torch's DDP: each process has the whole model, and gradients are averaged."""

    def _wrap(self) -> nn.Module:
        # Methods keep their buffers equal themselves. Newer torch has renamed the switch.
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        no_buffer_sync: Any = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
        return MMDistributedDataParallel(
            module=super()._wrap(),
            **no_buffer_sync,
            find_unused_parameters=self.config["find_unused_parameters"],
            gradient_as_bucket_view=True,
        )

    @contextlib.contextmanager
    def forward(self, synchronise: bool) -> Iterator[None]:
        model: Any = self.model
        with (
            super().forward(synchronise),
            contextlib.nullcontext() if synchronise else model.no_sync(),
        ):
            yield


def _plain_attributes(model: nn.Module) -> dict[int, Any]:
    """Attributes that are not modules or tensors, by id: a `deepcopy` memo that shares them."""
    parts = {id(module) for module in model.modules()}
    found: dict[int, Any] = {}
    values = [value for module in model.modules() for value in vars(module).values()]
    while values:
        value = values.pop()
        if isinstance(value, dict | list | tuple | set):
            values += value.values() if isinstance(value, dict) else value
        elif id(value) not in parts and not isinstance(value, Tensor | types.MethodType):
            found[id(value)] = value
    return found


class Sharded(Strategy):
    """torch's FSDP2: each process keeps a share of the weights, gradients and optimiser state.

    A block's weights are gathered while it runs, a teacher's as a student's. What lies outside
    the blocks is gathered for the whole pass.
    """

    sharded = True

    def _mesh(self) -> Any:
        return dist.device_mesh.DeviceMesh.from_group(dist.group.WORLD, self.device.type)  # type: ignore[arg-type]

    def _wrap(self) -> nn.Module:
        from torch.distributed.fsdp import fully_shard

        module, mesh = self.module, self._mesh()
        for name, parameter in module.named_parameters():
            if parameter.ndim == 0:
                raise SelfsupError(
                    f"FSDP cannot shard the scalar '{name}'. Give it the shape (1,)."
                )
            parameter.data = parameter.data.contiguous()
        # Sharded modules can be neither copied nor run by one process alone, so a template without
        # weights is kept for that.
        weightless = {
            id(p): nn.Parameter(p.detach().to("meta"), p.requires_grad) for p in module.parameters()
        }
        self._template = copy.deepcopy(module, _plain_attributes(module) | weightless)
        for block in blocks(module):  # each goes to the device in turn, and is divided there
            fully_shard(block, mesh=mesh)
        fully_shard(module, mesh=mesh)
        for buffer in module.buffers():
            buffer.copy_(from_first_process(buffer))
        return module

    def gather(self, content: dict[str, Any]) -> dict[str, Any]:
        def join(tensor: Tensor) -> Tensor | None:
            joined = shards.whole(tensor)
            return joined.cpu() if rank() == 0 else None

        return map_tensors(join, content)

    def scatter(self, checkpoint: Mapping[str, Any]) -> Mapping[str, Any]:
        own = dict(self.module.named_parameters(remove_duplicate=False))

        def divide(key: Any, value: Any) -> Any:
            if isinstance(value, Mapping):
                return {name: divide(name, item) for name, item in value.items()}
            is_weight = key in own and getattr(value, "shape", None) == own[key].shape
            return shards.placed_like(value, own[key]) if is_weight else value

        return divide(None, checkpoint)

    def inference_model(self) -> Model:
        sources, templates = (dict(each.named_modules()) for each in (self.module, self._template))
        filled: dict[int, Any] = {}
        for name, template in templates.items():
            source = sources[name]
            for key, empty in template.named_parameters(recurse=False):
                filled[id(empty)] = nn.Parameter(shards.whole(getattr(source, key)), False)
            template._buffers.update(source._buffers)
            for key, value in vars(source).items():  # such as `training`, or a temperature
                if key in vars(template) and isinstance(value, int | float | str | None):
                    vars(template)[key] = value
        return copy.deepcopy(self._template, _plain_attributes(self._template) | filled)


class ShardedByMachine(Sharded):
    """Sharded within each machine and copied between them, so weights never cross the network."""

    def _mesh(self) -> Any:
        own = int(os.environ.get("LOCAL_WORLD_SIZE", world_size()))
        if len(set(ranks.from_all(own))) > 1 or world_size() % own:
            raise SelfsupError(
                "strategy='hsdp' needs the same number of processes on each machine."
            )
        shape, names = (world_size() // own, own), ("machines", "shards")
        mesh = dist.device_mesh.init_device_mesh(self.device.type, shape, mesh_dim_names=names)
        for group in mesh.get_all_groups():
            ranks.set_timeout(self.config["timeout"], group)
        return mesh


_STRATEGIES = {"ddp": Replicated, "fsdp": Sharded, "hsdp": ShardedByMachine}


def strategy_type(name: Any) -> type[Strategy]:
    """The strategy that the config key names. A single process needs none."""
    name = "ddp" if name is None else name
    if not isinstance(name, str) or name not in _STRATEGIES:
        raise SelfsupError(f"Unknown strategy {name!r}. {suggest(name, _STRATEGIES)}")
    return _STRATEGIES[name] if world_size() > 1 else Strategy
