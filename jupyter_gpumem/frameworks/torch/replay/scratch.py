"""The memory that an operation takes inside its kernel, which no dispatch mode sees."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from .specs import torch

_COPY_STRIDED = {"_softmax", "_log_softmax", "_softmax_backward_data", "native_layer_norm"}
_COPY_STRIDED |= {"_log_softmax_backward_data", "native_layer_norm_backward", "nll_loss_forward"}
_COPY_STRIDED |= {"convolution", "convolution_backward", "embedding_dense_backward"}
MATRICES = {"mm", "bmm", "addmm", "baddbmm"}
_UNREDUCED = {"mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy"}


class Scratch(NamedTuple):
    size: int
    curve: Callable[[int], int] | None = None  # from `size`, if that is not yet in bytes


def _bytes(tensor: Any) -> int:
    return int(tensor.numel() * tensor.element_size())


def kept_behind(name: str, arguments: Sequence[Any]) -> int:
    """These losses reduce in place, so their scalar keeps a storage as large as the input."""
    return _bytes(arguments[0]) if name in _UNREDUCED else 0


def results(name: str, arguments: Sequence[Any]) -> Any:
    """Of the operations that PyTorch has no fake form of, or else NotImplemented."""
    if name == "_thnn_fused_gru_cell":
        hidden = arguments[2]
        return hidden.new_empty(hidden.shape), hidden.new_empty(len(hidden), 5 * hidden.shape[1])
    if name == "_thnn_fused_gru_cell_backward":
        new, (rows, width) = arguments[0].new_empty, arguments[0].shape
        biases = [new(3 * width) if arguments[2] else None for _ in range(2)]
        return new(rows, 3 * width), new(rows, 3 * width), new(rows, width), *biases
    return NotImplemented


def during(name: str, arguments: Sequence[Any]) -> Iterator[Scratch]:
    tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
    if name in _COPY_STRIDED:
        yield from (Scratch(_bytes(each)) for each in tensors if not _is_dense(each))
    elif name in MATRICES:
        yield from (Scratch(_bytes(each)) for each in tensors[-2:] if not _suits_blas(each))
    if name == "sum" and len(arguments) > 1 and arguments[1] and tensors[0].dim() > 1:
        shape = tensors[0].shape
        dims = {dim % len(shape) for dim in arguments[1]}
        if len(shape) - 1 not in dims and all(tensors[0].stride()):
            rows = math.prod(shape[dim] for dim in dims)
            columns = math.prod(size for dim, size in enumerate(shape) if dim not in dims)
            if 0 in dims:
                yield Scratch(rows, functools.partial(_partial_sums, columns))
    elif name in ("_softmax_backward_data", "embedding_dense_backward"):
        yield Scratch(_bytes(tensors[0]))
    elif name == "binary_cross_entropy_with_logits":
        yield from [Scratch(_bytes(tensors[0]))] * 3
    elif name in _UNREDUCED:
        yield Scratch(_bytes(tensors[0]))
    elif name.endswith("attention_backward"):  # the query's gradient is added up in float32
        yield Scratch(tensors[1].numel() * 4 + _bytes(tensors[0]))
        yield from (Scratch(_bytes(each)) for each in tensors[:1] if each.stride(-1) != 1)
    elif name.startswith("convolution"):  # one sample, unfolded
        given, weight = tensors[1:3] if name.endswith("backward") else tensors[:2]
        yield Scratch(math.prod(given.shape[1:]) * math.prod(weight.shape[2:]) * given.itemsize)


def _is_dense(tensor: Any) -> bool:
    is_image = tensor.dim() == 4 and tensor.is_contiguous(memory_format=torch.channels_last)
    return bool(tensor.is_contiguous() or is_image)


def _suits_blas(matrix: Any) -> bool:
    (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
    return bool((across == 1 and down >= columns) or (down == 1 and across >= rows))


def _partial_sums(columns: int, rows: int) -> int:
    """The buffer of a sum down the columns, as for a bias's gradient. See Reduce.cuh."""
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    blocks = (
        gpu.multi_processor_count * getattr(gpu, "max_threads_per_multi_processor", 2048) // 128
    )
    each, grid = math.ceil(rows / 4), math.ceil(columns / 128)
    if each < 256 or grid > blocks:
        return 0
    splits = max(min(math.ceil(blocks / grid), math.ceil(each / 16)), math.ceil(each / 256))
    return 512 * columns * splits if splits > 1 else 0
