"""Checks the tensors that a trainer hands over in process."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from aserve.api.parsing.fields import invalid
from aserve.errors import RequestError
from aserve.messages import TensorSpec, UpdateFromTensors


def read_named_tensors(given: Mapping[str, Any] | Iterable[tuple[str, Any]], abort: bool) -> UpdateFromTensors:
    try:
        pairs = dict(given).items()
    except (TypeError, ValueError):
        raise invalid("named_tensors", "a dict of tensors, or pairs of a name and a tensor", given) from None
    if not pairs:
        raise RequestError("named_tensors is empty.")
    for name, tensor in pairs:
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        if not (isinstance(name, str) and is_plain and not tensor.is_meta):
            raise RequestError(f"{name!r} must name a whole, dense tensor; call full_tensor() on a sharded one.")
    specs = (TensorSpec(name, str(one.dtype).removeprefix("torch."), tuple(one.shape)) for name, one in pairs)
    return UpdateFromTensors(tuple(specs), {name: one.detach() for name, one in pairs}, abort_all_requests=abort)
