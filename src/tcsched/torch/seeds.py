"""Turns the gradients that autograd hands over into tensors whose memory a kernel can read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import count

import torch
from torch import Tensor

Gradients = Sequence[Tensor | None]

_is_batched = torch._C._functorch.is_legacy_batchedtensor


def pulled_back(formula: Callable[[Gradients], Gradients], seeds: Gradients) -> Gradients:
    """`formula(seeds)`, whatever form the seeds have."""
    for seed in seeds:
        if seed is not None and _is_batched(seed):
            return _item_by_item(formula, seeds, seed)
    return formula([seed if seed is None else dense(seed) for seed in seeds])


def dense(tensor: Tensor) -> Tensor:
    if tensor.layout is not torch.strided:
        return tensor.to_dense()
    if tensor._is_zerotensor():  # which has no memory
        return tensor.clone()
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def _item_by_item(
    formula: Callable[[Gradients], Gradients], seeds: Gradients, batched: Tensor
) -> Gradients:
    """For `is_grads_batched=True`, which hides a leading dimension in each seed.

    A tensor that has no such dimension at some level is expanded to the length that is given.
    """
    lengths = (
        (level, {len(torch._remove_batch_dim(batched, level, n, 0)) for n in (0, 1)})
        for level in count(1)
    )
    level, (length,) = next(found for found in lengths if len(found[1]) == 1)
    whole = [x if x is None else torch._remove_batch_dim(x, level, length, 0) for x in seeds]
    items = [[x if x is None else x[item] for x in whole] for item in range(length)]
    results = zip(*[pulled_back(formula, item) for item in items], strict=True)
    return [
        None if parts[0] is None else torch._add_batch_dim(torch.stack(parts), 0, level)
        for parts in results
    ]
