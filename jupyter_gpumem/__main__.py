"""`python -m jupyter_gpumem` is `jupyter gpumem`."""

import sys

from .cli import main

sys.exit(main())
