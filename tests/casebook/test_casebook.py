"""Situations that were written one by one, many of them after public reports."""

import pytest

from tests.casebook import (
    kinds,
    more_reports,
    neighbours,
    pools,
    reports,
    stages,
    torch_memory,
    trainers,
    validation_reports,
)
from tests.casebook.judge import judge

pytestmark = pytest.mark.frameworks
BOOKS = (
    torch_memory,
    trainers,
    neighbours,
    pools,
    kinds,
    reports,
    more_reports,
    validation_reports,
    stages,
)
CASES = [case for book in BOOKS for case in book.CASES]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(case, make_machine, start_kernel, python_with):
    judge(case, make_machine, start_kernel, python_with)
