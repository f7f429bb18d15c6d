"""The advice on composed situations. `make advice-score SEED=n` runs other ones."""

import os

import pytest

from tests.advice import in_kernels, on_paper
from tests.advice.situations import compose
from tests.casebook.judge import judge

SEED = os.environ.get("GPUMEM_SEED") or "0"
ON_PAPER, IN_KERNELS = 3000, int(os.environ.get("GPUMEM_SITUATIONS") or 24)


def test_the_planner(record_property):
    situations = [compose(f"{SEED}-{n}") for n in range(ON_PAPER)]
    misses = {each: miss for each in situations if (miss := on_paper.miss(each))}
    record_property("score", f"{ON_PAPER - len(misses)} of {ON_PAPER}")
    print(f"The planner is right on {ON_PAPER - len(misses)} of {ON_PAPER} situations.")
    assert len(misses) <= 0.05 * ON_PAPER, list(misses.items())[:5]


@pytest.mark.frameworks
@pytest.mark.parametrize("n", range(IN_KERNELS))
def test_in_a_kernel(n, make_machine, start_kernel, python_with):
    situation = compose(f"{SEED}-kernel-{n}", most_ram_gib=2)
    print(situation)
    judge(in_kernels.case(situation), make_machine, start_kernel, python_with)
