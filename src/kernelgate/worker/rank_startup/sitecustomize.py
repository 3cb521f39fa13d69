"""Makes a Python process that a test has started print its stack on SIGUSR1, into its worker's output.

Python imports this file as it starts, since the worker has put this folder on `PYTHONPATH`. The process's own stderr
would not do: pytest, or the test, may be capturing that.
"""

import contextlib
import faulthandler
import importlib
import os
import signal
import sys

with contextlib.suppress(OSError, KeyError):  # the worker has ended, or the test has cleared the environment
    faulthandler.register(signal.SIGUSR1, os.open(os.environ["KERNELGATE_STACKS"], os.O_WRONLY | os.O_APPEND))

# This module hides the `sitecustomize` that the installation may have.
sys.path.remove(os.path.dirname(__file__))  # noqa: PTH120
_this_module = sys.modules.pop(__name__)
try:
    importlib.import_module(__name__)
except ModuleNotFoundError:
    sys.modules[__name__] = _this_module
