"""Checking the driver, the frameworks and Jupyter's set-up."""

from ...core.arguments import Flag
from ...core.command import Command, on_demand

COMMANDS = (
    Command(
        "doctor",
        "check the set-up",
        (Flag("allocate", "also allocate in each framework"),),
        local=on_demand(f"{__name__}.checks:magic"),
        terminal=on_demand(f"{__name__}.checks:terminal"),
    ),
)
