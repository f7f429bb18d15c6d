"""Moving the bytes of PyTorch's storages off the GPU and back, under the same Python objects.

A parked storage keeps its size, has a null pointer, and has a guard that makes every access to
that pointer raise. Without the guard, kernels would read address 0 and `torch.save` would write
nothing, so there is no way to park without it.
"""

from __future__ import annotations

import contextlib
import gc
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

from ...core import cuda, faults
from ..base import Framework, counters_on
from ..capabilities.tracing import Stack
from . import movable
from .adapter import PyTorch

GUARD = "gpumem: this tensor is parked in RAM. Run any cell, or %gpumem unpark, to bring it back."
_PRIVATE_CALLS = (
    "_set_storage_data_ptr_access_error_msg",
    "_clear_storage_data_ptr_access_error_msg",
    "_storage_throw_on_immutable_data_ptr",
    "_construct_storage_from_data_pointer",
    "_has_Standard_Deleter",
    "_storage_Use_Count",
    "_cuda_clearCublasWorkspaces",
)
_POINTER_KEEPERS = ("pycuda.driver", "tensorrt", "taichi", "mlx.core")


def is_possible(active: set[Framework]) -> bool:
    """Beside these frameworks on the GPU, as far as shows without a search. Safe on any thread."""
    with faults.contained("asking whether parking is possible"):
        return _obstacle(active) is None
    return False


def _obstacle(active: set[Framework]) -> str | None:
    adapter = next((each for each in active if isinstance(each, PyTorch)), None)
    if others := sorted(active - {adapter}, key=lambda each: each.title):
        title = others[0].title
        if adapter:
            return f"{title} uses the GPU here too, and may hold pointers into PyTorch's memory"
        if others[0].keeps_pool:
            return (
                f"only PyTorch can park, and {title} never gives its pool back. Save your work, "
                "restart, and run `%gpumem growth on` first, so that it takes only what it needs"
            )
        return f"only PyTorch can park; `%gpumem free` returns {title}'s cache"
    if adapter is None:
        return "PyTorch holds no GPU memory in this kernel"
    torch = adapter.module
    has_calls = all(hasattr(torch._C, name) for name in _PRIVATE_CALLS)
    if not (has_calls and hasattr(torch.UntypedStorage, "_swap_data_ptr_")):
        return (
            f"PyTorch {torch.__version__} lacks the calls that make parking safe, which came in "
            "2.12; `model.cpu()` and then `%gpumem free` give a model's memory back"
        )
    if not adapter.has_own_allocator():
        return "parking needs PyTorch's own caching allocator"
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return (
            "this kernel has a process group, which may hold pointers to its tensors; "
            "end it with torch.distributed.destroy_process_group()"
        )
    if library := next(filter(sys.modules.__contains__, _POINTER_KEEPERS), None):
        return f"{library} is loaded, and may hold pointers into PyTorch's memory"
    return None


def _error_of(call: Callable[[], object]) -> str:
    try:
        call()
    except RuntimeError as error:
        return str(error)
    return ""


class Slot:
    """One storage. Each method can be repeated, and leaves it usable or guarded at every step."""

    __slots__ = ("address", "bytes", "ordinal", "spare", "stack", "storage", "stream")

    def __init__(self, found: movable.Movable, stack: Stack = ()) -> None:
        self.storage, self.ordinal, self.stream, self.bytes, _ = found
        self.stack = stack  # of its allocation, while tracing is on
        self.address = 0  # of its copy in RAM
        self.spare: Any = None  # while it is away: a storage that has its bytes on the GPU

    @property
    def is_away(self) -> bool:
        return not self.storage.resizable()  # the placeholder is not, and all that we move are


class Mover:
    def __init__(self, frameworks: list[Framework]) -> None:
        active = {each for gpu in cuda.contexts() for each in counters_on(gpu, frameworks)}
        if reason := _obstacle(active):
            raise ValueError(reason)
        self._adapter = next(each for each in frameworks if isinstance(each, PyTorch))
        self._torch = self._adapter.module
        self._native = self._torch._C
        self._cpu = self._torch.device("cpu")
        self._probe()

    def _probe(self) -> None:
        """Try the private calls on storages that have no memory, since the GPU may be full."""
        device = self._torch.device("cuda", cuda.contexts()[0].ordinal)
        slot = Slot(movable.Movable(self._torch.UntypedStorage(0, device=device), 0, 0, 8))
        try:
            self.take_away(slot)
            if GUARD not in _error_of(slot.storage.data_ptr):
                raise TypeError("the guard does not hold")
            was_away = slot.is_away and slot.storage.nbytes() == slot.bytes
            self.put_back(slot)
            if not was_away or slot.is_away or slot.storage.data_ptr():
                raise TypeError("the swap is incomplete")
        except (TypeError, RuntimeError) as error:
            version = self._torch.__version__
            raise ValueError(f"PyTorch {version} cannot park safely: {error}") from None

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Keep the user's modes and subclasses from running."""
        with self._adapter.inspecting(), self._native._DisableTorchDispatch():
            yield

    def find(self) -> tuple[list[Slot], dict[str, int]]:
        """What can move, largest first for each GPU and stream, and the rest by reason."""
        segments = self._adapter.memory_snapshot()
        if not segments and any(self._torch.cuda.memory_allocated(n) for n in self._ordinals()):
            raise ValueError("another thread is using a MemPool with an allocator of its own")
        gc.collect()  # garbage is not worth copying, and a dead CUDA graph is no obstacle
        found, skipped = movable.find(self._torch, segments)
        found.sort(key=lambda each: (each.ordinal, each.stream, -each.bytes))
        tracer = self._adapter.tracer
        stacks = tracer.stacks_in(segments) if tracer.is_on else {}
        return [Slot(f, stacks.get((f.ordinal, f.address), (0, ()))[1]) for f in found], skipped

    def _ordinals(self) -> list[int]:
        return [each.ordinal for each in cuda.contexts()]

    def take_away(self, slot: Slot) -> None:
        """Swap first and copy afterwards, so that no write can come after the copy."""
        native, storage = self._native, slot.storage
        spare = native._construct_storage_from_data_pointer(0, storage.device, slot.bytes)
        slot.spare = spare
        # The swap exchanges the guard's flag, but not its text.
        native._set_storage_data_ptr_access_error_msg(spare._cdata, GUARD)
        native._set_storage_data_ptr_access_error_msg(storage._cdata, GUARD)
        storage._swap_data_ptr_(spare)
        native._clear_storage_data_ptr_access_error_msg(spare._cdata)

    def put_back(self, slot: Slot) -> None:
        if slot.is_away:
            slot.storage._swap_data_ptr_(slot.spare)
        self._native._clear_storage_data_ptr_access_error_msg(slot.storage._cdata)
        slot.spare = None

    def is_deleted(self, slot: Slot) -> bool:
        """Whether no tensor has the storage any more, and no variable has it bare."""
        alone = self._native._storage_Use_Count(slot.storage._cdata) == 1
        return bool(alone) and sys.getrefcount(slot.storage) <= 2  # the slot and this call

    def synchronize(self) -> None:
        for ordinal in self._ordinals():
            self._torch.cuda.synchronize(ordinal)

    def _in_ram(self, address: int, size: int) -> Any:
        return self._native._construct_storage_from_data_pointer(address, self._cpu, size)

    def copy_out(self, slot: Slot, start: int, end: int) -> None:
        source = slot.spare if end - start == slot.bytes else slot.spare[start:end]
        self._in_ram(slot.address + start, end - start).copy_(source)

    def copy_in(self, slot: Slot, fresh: Any, start: int, end: int) -> None:
        target = fresh if end - start == slot.bytes else fresh[start:end]
        target.copy_(self._in_ram(slot.address + start, end - start))

    def allocate(self, slots: Sequence[Slot], fresh: dict[Slot, Any]) -> None:
        """New memory on each one's own GPU and stream. MemoryError if there is no room."""
        gpu, make = self._torch.cuda, self._torch.UntypedStorage
        for (ordinal, stream), group in itertools.groupby(slots, lambda s: (s.ordinal, s.stream)):
            own = gpu.ExternalStream(stream, ordinal) if stream else gpu.default_stream(ordinal)
            device = self._torch.device("cuda", ordinal)
            with gpu.device(ordinal), gpu.stream(own):
                try:
                    fresh.update((slot, make(slot.bytes, device=device)) for slot in group)
                except RuntimeError as error:
                    if self._adapter.exhausted(error) == "gpu":
                        raise MemoryError(ordinal) from None
                    raise
        if self._adapter.tracer.is_on:
            moved = {(slot.ordinal, each.data_ptr()): slot.stack for slot, each in fresh.items()}
            self._adapter.tracer.moved = moved

    def room(self, ordinal: int) -> tuple[int, int | None]:
        """The bytes that PyTorch could still get on a GPU, and those left under its cap."""
        gpu = self._torch.cuda
        (free, total), in_use = gpu.mem_get_info(ordinal), gpu.memory_allocated(ordinal)
        fraction = gpu.get_per_process_memory_fraction(ordinal)
        under_cap = int(fraction * total) - in_use if fraction < 1 else None
        return free + gpu.memory_reserved(ordinal) - in_use, under_cap

    def in_use(self) -> int:
        return sum(map(self._torch.cuda.memory_allocated, self._ordinals()))

    def release(self) -> None:
        """One workspace left behind would pin a whole segment. Only a CUDA graph needs them."""
        self._native._cuda_clearCublasWorkspaces()
        self.empty_cache()

    def empty_cache(self) -> None:
        for device in cuda.contexts():
            self._adapter.release(device)

    def save(self, value: Any, slots: Sequence[Slot], file: IO[bytes]) -> None:
        """`torch.save` of a state_dict or of tensors, with the parked ones read from RAM."""
        torch, by_storage = self._torch, {each.storage._cdata: each for each in slots}
        copies: dict[Slot, Any] = {}  # so that tied weights stay tied

        def from_ram(tensor: Any) -> Any:
            strided = tensor.layout is torch.strided
            slot = by_storage.get(tensor.untyped_storage()._cdata) if strided else None
            if slot is None or not slot.is_away:
                return tensor
            if slot not in copies:
                copies[slot] = (
                    self._in_ram(slot.address, slot.bytes)
                    if slot.spare is None
                    else slot.spare.cpu()
                )
            shell = torch.empty(0, dtype=tensor.dtype, device="cpu")
            return shell.set_(copies[slot], tensor.storage_offset(), tensor.shape, tensor.stride())

        pytree = torch.utils._pytree
        state = pytree.tree_map(lambda v: v.state_dict() if hasattr(v, "state_dict") else v, value)
        torch.save(pytree.tree_map_only(torch.Tensor, from_ram, state), file)
