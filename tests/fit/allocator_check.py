"""Run in PyTorch's environment: random traces in the real allocator and in our model of it."""

import random
import sys

import torch

from jupyter_gpumem.frameworks.torch.replay.allocator import Allocator

MIB = 1 << 20


# Among equal free blocks, older releases choose by address, and newer ones by the segment's age.
BY_ADDRESS = torch.__version__ < "2.14"


def agree(seed):
    torch.cuda.empty_cache()
    pick, held, failures = random.Random(seed), [], 0
    capacity = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
    model = Allocator(torch.cuda.memory_snapshot(), capacity)
    for _ in range(400):
        if held and pick.random() < 0.45:
            model.free(held.pop(pick.randrange(len(held)))[1])
        else:
            size = int(2 ** pick.uniform(0, 30))
            block = model.allocate(size)
            try:
                held.append((torch.empty(size, dtype=torch.uint8, device="cuda"), block))
            except torch.cuda.OutOfMemoryError:
                failures += 1
                assert block is None, size
                continue
            assert block is not None, size
            if BY_ADDRESS and block.address > 1 << 60:  # a new segment
                tail = block.after
                block.address = held[-1][0].data_ptr()
                if tail and tail.is_free:
                    model._unlist(tail)
                    tail.address = block.address + block.size
                    model._list(tail)
        assert model.allocated == torch.cuda.memory_allocated()
        assert model.reserved == torch.cuda.memory_reserved()
    return failures


if __name__ == "__main__":
    print(sum(agree(seed) for seed in range(int(sys.argv[1]))))
