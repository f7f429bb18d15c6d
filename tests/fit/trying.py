"""Running a workload until it fails, asking `fit`, and finding the true maximum by bisection."""

import re

from tests.fit.workloads import PRELUDE, RESET


class Bench:
    def __init__(self, kernel, workload, *, first=""):
        self.kernel, self.workload = kernel, workload
        kernel.run(f"{PRELUDE}{first}\n{workload.setup}")

    def runs(self, batch):
        reply = self.kernel.client.execute_interactive(
            self.workload.run.replace("{n}", str(batch)),
            output_hook=lambda _: None,
            stop_on_error=False,
            timeout=600,
        )["content"]
        assert reply["status"] == "ok" or reply["ename"] == "OutOfMemoryError", reply["traceback"]
        return reply["status"] == "ok"

    def fit(self, arguments=""):
        """The result as a dictionary, with the seconds until its first line."""
        self.kernel.run(
            "import time; from jupyter_gpumem.notebook import local\n"
            "times = [time.monotonic()]\n"
            f"answer = local.run('fit', {arguments} say=lambda _: times.append(time.monotonic()))"
        )
        return self.kernel.value("answer | {'seconds': times[1] - times[0]}")

    def prepare(self, answer):
        """Run the lines that the answer asks for first."""
        for note in answer["notes"]:
            if note.startswith("First run"):
                self.kernel.run("\n".join(re.findall("`(.*?)`", note)))

    def runs_afresh(self, batch):
        self.kernel.run(RESET)
        return self.runs(batch)

    def true_maximum(self, low, high):
        """`low` runs, and `high` does not. It stops within 1%, on the high side."""
        while high - low > 1 + low // 100:
            middle = (low + high) // 2
            low, high = (middle, high) if self.runs_afresh(middle) else (low, middle)
        return high - 1
