"""Random object graphs, parked and restored with a fault at each line. It runs beside PyTorch."""

import gc
import itertools
import linecache
import random
import sys
import warnings

import torch

from jupyter_gpumem import frameworks
from jupyter_gpumem.features.park import parked as lots
from jupyter_gpumem.frameworks.torch.move import GUARD

MOVING = (lots.__file__, sys.modules[lots.Mover.__module__].__file__)


def build(chance):
    """Functions that each give one tensor, and the losses whose graphs hold some of them."""
    getters, losses = [], []

    def fresh(count, device):
        values = [float(chance.randrange(1000)) for _ in range(count)]
        return torch.tensor(values, dtype=chance.choice([torch.float32, torch.float16])).to(device)

    def keep(*tensors):
        getters.extend((lambda each=each: each) for each in tensors)

    for kind in chance.sample(["view", "tied", "graph", "sparse", "stream", "bare"], 4):
        device = f"cuda:{chance.randrange(torch.cuda.device_count())}"
        tensor = fresh(chance.randrange(8, 700), device)
        if kind == "view":
            keep(tensor[chance.randrange(4) :], tensor[2:6], *[tensor] * chance.randrange(2))
        elif kind == "tied":
            weight = torch.nn.Parameter(tensor)
            weight.grad = torch.zeros_like(tensor, device="cpu").add(7).to(device)
            keep(weight, torch.nn.Parameter(weight.data))
            getters.append(lambda weight=weight: weight.grad)
        elif kind == "graph":
            losses.append(torch.nn.Parameter(torch.empty_like(tensor)) * tensor)
            getters.append(lambda loss=losses[-1]: loss.grad_fn._saved_other)
        elif kind == "sparse":
            sparse = tensor.cpu().to_sparse().to(device)
            getters += [sparse._values, sparse._indices]
        elif kind == "stream":
            with torch.cuda.stream(torch.cuda.Stream(device)):
                keep(fresh(50, device))
        else:
            storage = tensor.untyped_storage()
            empty = torch.empty(0, dtype=torch.uint8, device=device)
            getters.append(lambda storage=storage, empty=empty: empty.clone().set_(storage))
    return getters, losses


def read(getter):
    """A tensor's bytes, place and storage, or None if it is guarded."""
    try:
        tensor = getter().detach()
        layout = tensor.device, tensor.shape, tensor.storage_offset()
        return tensor.cpu().tolist(), layout, tensor.untyped_storage()._cdata
    except RuntimeError as error:
        if GUARD not in str(error):
            raise
    return None


def with_fault(work, step, fault):
    """Raise the fault before the step-th line of the moving code. Return whether there was one."""
    lines = itertools.count()

    def trace(frame, event, _):
        if frame.f_code.co_filename not in MOVING:
            return None
        # Python never takes an interrupt between the end of a `with` block and its exit.
        text = linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip()
        if event == "line" and not text.startswith("with ") and next(lines) == step:
            raise fault
        return trace

    sys.settrace(trace)
    try:
        work()
    except (fault, ValueError):
        pass
    finally:
        sys.settrace(None)
    return next(lines) > step


def in_use():
    return sum(map(torch.cuda.memory_allocated, range(torch.cuda.device_count())))


def check(seed, fault):
    getters, losses = build(random.Random(seed))
    expected, size = list(map(read, getters)), in_use()
    lot, faults = lots.ParkedStorages(frameworks.create()), 0
    for move in (lot.park, lot.restore):
        for step in itertools.count():
            if move == lot.restore:
                assert lot.park() == {}
                assert in_use() == 0
                assert set(map(read, getters)) == {None}
            had_fault = with_fault(move, step, fault)
            found = list(map(read, getters))
            assert all(now in (None, then) for now, then in zip(found, expected, strict=True))
            if fault is KeyboardInterrupt:
                assert found in (expected, [None] * len(found)), (seed, step)
            if step % 2:  # what a broken move has left must survive another park too
                lot.park()
            lot.restore()
            assert list(map(read, getters)) == expected, (seed, step)
            assert (bool(lot), in_use()) == (False, size), (seed, step)
            if not had_fault:
                break
            faults += 1
    for loss in losses:
        loss.sum().backward()
    return faults


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    lots._CHUNK = 1024  # so that small storages are copied in pieces
    torch.cuda.init()
    gc.freeze()  # so that thousands of searches take seconds
    count = 0
    for seed in range(4):
        count += check(seed, (KeyboardInterrupt, RuntimeError)[seed % 2])
        gc.collect()
    print(count)
