"""Runs the command line for `python -m kernelgate`."""

import sys

from .cli import main

sys.exit(main())
