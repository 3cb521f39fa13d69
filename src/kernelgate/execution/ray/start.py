"""Starts an embedded Ray that stays on loopback, or joins a cluster.

Left to itself, even a local Ray listens on every interface, probes a public address to learn its own, and queries cloud
metadata services for its usage report before it reads the opt-out.
"""

import logging
import os
import secrets
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch
from urllib.parse import urlsplit

from ... import interruption
from ...errors import InfrastructureError, UsageError
from ..process.janitor import Janitor
from ..process.spawning import head_start

if TYPE_CHECKING:
    from .cluster import Cluster

_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/"}
# Read when Ray is imported. Despite its name, it keeps Ray on Linux from swapping 127.0.0.1 for another address.
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# Ray gives its workers a low priority, and on a busy machine they would all but stop.
_FULL_PRIORITY = {"RAY_worker_niceness": "0"}
# These are read when Ray is imported.
_ONLY_WHEN_ASKED = {
    # Else Ray would answer SIGTERM with a native stack trace, as if the driver had crashed.
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
    # Else a call that a thread makes after the shutdown would start another Ray, with none of the settings above.
    "RAY_ENABLE_AUTO_CONNECT": "0",
    # Else under `uv run`, Ray would upload the working folder and build another environment from it.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_CONNECT_SECONDS = 10


def connected(address: str | None, likely_device: str | None = None) -> AbstractContextManager["Cluster"]:
    """Start an embedded Ray, or join one. With a `likely_device`, the former's workers begin to import at once."""
    return _embedded(likely_device) if address in (None, "local") else _joined(str(address))


@contextmanager
def private_home() -> Iterator[str]:
    """Make a home folder for Ray's daemons, which are to be started `confined_to` it."""
    with tempfile.TemporaryDirectory(prefix="kg-", dir=_short_temporary_folder(), ignore_cleanup_errors=True) as home:
        # With this file in their home, the daemons take the cloud provider as known and ask no metadata service.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        token = Path(home, ".ray", "auth_token")  # Ray would announce one that it made itself
        token.parent.mkdir(0o700)
        token.touch(0o600)
        token.write_text(secrets.token_hex(32))
        yield home


def confined_to(home: str) -> AbstractContextManager[None]:
    return _variables(_QUIET | _ONLY_WHEN_ASKED | _LOOPBACK | _FULL_PRIORITY | {"HOME": home})


@contextmanager
def _embedded(likely_device: str | None) -> Iterator["Cluster"]:
    variables = {"HOME": str(Path.home())}
    with private_home() as home, closing(Janitor()) as janitor:
        janitor.remove_later(home)
        variables |= head_start(likely_device, home, janitor) if likely_device else {}
        with confined_to(home), _daemons_in_the_care_of(janitor):
            _init(
                "an embedded Ray did not start",
                address="local",
                include_dashboard=False,
                object_store_memory=80 << 20,
                _node_ip_address="127.0.0.1",
                _temp_dir=home,
                # Ray would start an idle Python process for each core.
                _system_config={"enable_worker_prestart": False, "prestart_worker_first_driver": False},
            )
        with _shut_down_after(None, variables, is_embedded=True) as cluster:
            yield cluster


def _daemons_in_the_care_of(janitor: Janitor) -> AbstractContextManager[object]:
    """Start each process in a session of its own. CI signals a whole group, and Ray would die before the report."""
    start: Any = subprocess.Popen.__init__

    def start_apart(process: Any, *args: Any, **kwargs: Any) -> None:
        start(process, *args, **kwargs | {"start_new_session": True})
        janitor.end_later(process.pid)

    return patch.object(subprocess.Popen, "__init__", start_apart)


@contextmanager
def _joined(address: str) -> Iterator["Cluster"]:
    is_local, head = False, None
    if address != "auto":
        host, port = head = _host_and_port(address)
        is_local = host in ("localhost", "::1") or host.startswith("127.")
        try:
            socket.create_connection((host, port), _CONNECT_SECONDS).close()  # Ray would retry for minutes
        except OSError as error:
            raise InfrastructureError(f"no Ray cluster answers at {address}: {error}") from None
    with _variables(_QUIET | _ONLY_WHEN_ASKED | (_LOOPBACK if is_local else {})):
        _init(f"could not join the Ray cluster at {address}", address=address)
    with _shut_down_after(head, {}, is_embedded=False) as cluster:
        yield cluster


def _init(failure: str, **options: object) -> None:
    import ray

    try:
        with patch.object(signal, "signal"):  # Ray would put its own handler in place, which exits without a report
            ray.init(logging_level=logging.ERROR, log_to_driver=False, **options)
    except Exception as error:
        ray.shutdown()
        raise InfrastructureError(f"{failure}: {error}") from None


@contextmanager
def _shut_down_after(
    head: tuple[str, int] | None, variables: Mapping[str, str], is_embedded: bool
) -> Iterator["Cluster"]:
    import ray

    from .cluster import Cluster

    cluster = Cluster(head or _host_and_port(ray.get_runtime_context().gcs_address), variables, is_embedded)
    try:
        yield cluster
    finally:
        cluster.close()
        if not cluster.is_lost and not interruption.has_come():  # Ray would wait, and the process is about to end
            # Ray would give its own daemons a second to end, which they miss. Nothing of theirs is kept.
            with patch.object(subprocess.Popen, "terminate", subprocess.Popen.kill):
                ray.shutdown()


def _host_and_port(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if parts.hostname and parts.port and parts.scheme in ("", "ray"):
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise UsageError(f"--address (or RAY_ADDRESS): expected HOST:PORT, ray://HOST:PORT or auto, got {address!r}")


def _short_temporary_folder() -> str:
    """Ray keeps Unix sockets 70 characters below it, and their paths are limited to about 105."""
    usual = tempfile.gettempdir()
    return usual if len(usual) <= 20 else "/tmp"


@contextmanager
def _variables(values: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables. Only HOME is put back, since Ray reads the others again later."""
    home = os.environ.get("HOME")
    os.environ.update(values)
    try:
        yield
    finally:
        if home is None:
            os.environ.pop("HOME", None)
        else:
            os.environ["HOME"] = home
