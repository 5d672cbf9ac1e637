"""Reads and sets a parameter that FSDP may have spread over several processes."""

import sys

from torch import Tensor


def whole(parameter: Tensor) -> Tensor:
    """All of its values. If it is sharded, every process must ask."""
    return parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter


def assign_(parameter: Tensor, value: Tensor) -> None:
    """Copies `value` into `parameter`. If that is sharded, the first process's `value` is used."""
    if hasattr(parameter, "placements"):
        # The module that defines sharded tensors has had several names.
        distribute = sys.modules[type(parameter).__module__].distribute_tensor
        value = value.to(parameter.device, parameter.dtype).expand(parameter.shape).contiguous()
        value = distribute(value, parameter.device_mesh, parameter.placements)  # type: ignore[attr-defined]
    parameter.copy_(value)
