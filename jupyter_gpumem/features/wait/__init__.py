"""Waiting until a GPU has room, and starting a program then."""

import argparse

from ...core.arguments import TIMEOUT, Option, Value, Words
from ...core.command import Command, on_demand

COMMANDS = (
    Command(
        "wait",
        "wait until a GPU has this much free",
        (Value("size", "as in 8GB", "SIZE", required=True), TIMEOUT),
        local=on_demand(f"{__name__}.in_kernel:magic"),
        terminal=on_demand(f"{__name__}.launch:wait"),
    ),
    Command(
        "run",
        "run a command under a limit, on chosen GPUs, or once there is room",
        (
            Option("limit", "cap each of its Python processes, as in 8GB or 50%%", "AMOUNT"),
            Option("use", "the GPUs, as in 0,1 or auto", "GPUS"),
            Option("wait", "first wait until this much is free", "SIZE"),
            TIMEOUT,
            Words("program", "the command", "-- COMMAND", nargs=argparse.REMAINDER),
        ),
        terminal=on_demand(f"{__name__}.launch:run"),
        magic=False,
    ),
)
