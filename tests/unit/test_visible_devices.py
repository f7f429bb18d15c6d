import pytest

from jupyter_gpumem.features.limit.visible_devices import VISIBLE, parse

GPUS = [{"index": index, "uuid": uuid} for index, uuid in enumerate(["GPU-ab-1", "GPU-ac-2"])]


@pytest.mark.parametrize(
    ("value", "indices", "sound"),
    [
        (None, [0, 1], True),
        ("1, 0", [1, 0], True),
        ("GPU-ac", [1], True),
        ("", [], False),
        ("-1", [], False),
        ("1,5,0", [1], False),
        ("GPU-a", [], False),
        ("ab-1", [], False),
        ("0,GPU-ab", [], False),
    ],
)
def test_it_is_read_as_cuda_reads_it(value, indices, sound):
    visible = parse({} if value is None else {VISIBLE: value}, GPUS)
    assert ([gpu["index"] for gpu in visible.gpus], not visible.problem) == (indices, sound)
