"""The momentum teacher of MoCo, BYOL, DINO and their successors."""

from __future__ import annotations

import copy
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from selfsup.errors import SelfsupError
from selfsup.methods.base import Method, check_shares
from selfsup.ops.momentum import cosine_ramp, update_average


class MomentumMethod(Method):
    """A method with a `teacher`: a moving average of some of its parts, which takes no gradients.

    Args:
        momentum: Share of its weights that the teacher keeps at each optimiser step.
        final_momentum: What that share rises to, along a cosine. None keeps it constant.
        export: Whether the 'student' or the 'teacher' is validated and exported.
    """

    teacher: nn.ModuleDict

    def __init__(
        self,
        *,
        momentum: float,
        final_momentum: float | None,
        export: str = "student",
        **model: Any,
    ) -> None:
        super().__init__(**model)
        if export not in ("student", "teacher"):
            raise SelfsupError(f"model.export is 'student' or 'teacher', not {export!r}.")
        self.result_key = "teacher.backbone" if export == "teacher" else "backbone"
        self.momentum = momentum
        self.final_momentum = momentum if final_momentum is None else final_momentum
        check_shares(momentum=momentum, final_momentum=self.final_momentum)

    def add_teacher(self, *parts: str) -> None:
        """Make the teacher from copies of the modules with these names."""
        self.teacher = nn.ModuleDict({name: copy.deepcopy(getattr(self, name)) for name in parts})
        self.teacher.requires_grad_(False)
        self.train(self.training)

    def student(self) -> nn.ModuleDict:
        """The modules that the teacher follows, under the same names."""
        return nn.ModuleDict({name: getattr(self, name) for name in self.teacher})

    def train(self, mode: bool = True) -> MomentumMethod:
        super().train(mode)
        # The teacher runs in eval mode, except that its BatchNorm layers follow the student's mode.
        for copied, original in zip(self.teacher.modules(), self.student().modules()):
            copied.training = original.training and isinstance(original, _BatchNorm)
        return self

    def after_loading_weights(self) -> None:
        self.teacher.load_state_dict(self.student().state_dict())

    def after_step(self) -> None:
        momentum = cosine_ramp(self.momentum, self.final_momentum, self.progress)
        averages, values = list(self.teacher.parameters()), list(self.student().parameters())
        update_average(averages, values, momentum)
