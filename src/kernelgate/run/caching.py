"""Makes the digests under which a run caches what it has learnt about a project's code."""

import hashlib

from ..execution.ray.bundle import list_kernelgate_files
from . import surroundings
from .sources import file_digest
from .testbed import Testbed


def digest_environment(testbed: Testbed) -> str:
    """Return a digest of the versions, options, variables and installed packages that the project's code runs with."""
    variables = surroundings.digest_variables()
    variables.pop("$CUDA_VISIBLE_DEVICES", None)
    return digest_value(
        [
            (testbed.environment.versions, testbed.seed, testbed.options.timeout),
            (sorted(testbed.project.contracts.entries), testbed.project.pythonpath),
            sorted(variables.items()),
            sorted(surroundings.digest_software(surroundings.import_path(), testbed.project.root).items()),
            [file_digest(path) for path in list_kernelgate_files().values()],
        ]
    )


def digest_value(value: object) -> str:
    """Return a short hash of a value's `repr`."""
    return hashlib.sha256(repr(value).encode(errors="backslashreplace")).hexdigest()[:24]
