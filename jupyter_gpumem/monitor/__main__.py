"""Print the GPUs as the kernel with the given pid is told about them. See `runtime.borrowed`."""

import json
import os
import sys

from ..machine.readings import Viewer
from .monitor import Monitor

if __name__ == "__main__":
    survey = Monitor(Viewer(os.getpid())).snapshot()
    gpus = survey.gpus_for(int(sys.argv[1]))
    print(json.dumps(gpus))
