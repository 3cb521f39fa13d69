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
from urllib.parse import urlsplit

from ... import interruption
from ...errors import InfrastructureError, UsageError
from ...patching import patched
from ..process.janitor import Janitor
from ..process.spawning import start_shared_fork_server

if TYPE_CHECKING:
    from .cluster import Cluster

_NO_USAGE_STATS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/"}
# Read when Ray is imported. Despite its name, it keeps Ray on Linux from swapping 127.0.0.1 for another address.
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
# Ray gives its workers a low priority, and on a busy machine they would all but stop.
_FULL_PRIORITY = {"RAY_worker_niceness": "0"}
# Only recent releases ask for a token by default. Without one, any user of the machine could join.
_TOKEN = {"RAY_AUTH_MODE": "token"}
# These are read when Ray is imported.
_NO_IMPLICIT_ACTIONS = {
    # Else Ray would answer SIGTERM with a native stack trace, as if the driver had crashed.
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
    # Else a call that a thread makes after the shutdown would start another Ray, with none of the settings above.
    "RAY_ENABLE_AUTO_CONNECT": "0",
    # Else under `uv run`, Ray would upload the working folder and build another environment from it.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_CONNECT_SECONDS = 10


def connect_to_ray(address: str | None, likely_device: str | None = None) -> AbstractContextManager["Cluster"]:
    """Return a context that starts an embedded Ray, or joins the cluster at `address`, and disconnects afterwards.

    With a `likely_device`, a fork server for that device imports torch while an embedded Ray is starting.
    """
    if address in (None, "local"):
        return _start_embedded_ray(likely_device)
    return _join_cluster(str(address))


@contextmanager
def private_home() -> Iterator[str]:
    """Yield a temporary home folder that gives Ray's daemons a token and keeps them from cloud metadata services.

    The daemons must be started inside `loopback_environment` with this folder.
    """
    with tempfile.TemporaryDirectory(
        prefix="kg-", dir=_choose_short_temporary_folder(), ignore_cleanup_errors=True
    ) as home:
        # With this file in their home, the daemons take the cloud provider as known and ask no metadata service.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        token = Path(home, ".ray", "auth_token")  # Ray would announce one that it made itself
        token.parent.mkdir(0o700)
        token.touch(0o600)
        token.write_text(secrets.token_hex(32))
        yield home


def loopback_environment(home: str) -> AbstractContextManager[None]:
    """Return a context that sets HOME, and the environment variables that keep Ray off outside addresses."""
    settings = _NO_USAGE_STATS | _NO_IMPLICIT_ACTIONS | _LOOPBACK | _FULL_PRIORITY | _TOKEN
    return _set_environment(settings | {"HOME": home})


@contextmanager
def _start_embedded_ray(likely_device: str | None) -> Iterator["Cluster"]:
    """Start a Ray on this machine that uses only loopback, yield its cluster, and shut it down afterwards."""
    variables = {"HOME": str(Path.home())}  # workers need the real home, for Triton's cache
    with private_home() as home, closing(Janitor()) as janitor:
        janitor.remove_later(home)
        if likely_device:
            variables |= start_shared_fork_server(likely_device, home, janitor)
        with loopback_environment(home), _register_subprocesses_with(janitor):
            _init_ray(
                "an embedded Ray did not start",
                address="local",
                include_dashboard=False,
                object_store_memory=80 << 20,
                _node_ip_address="127.0.0.1",
                _temp_dir=home,
                # Ray would start an idle Python process for each core.
                _system_config={"enable_worker_prestart": False, "prestart_worker_first_driver": False},
            )
        with _monitor_until_shutdown(None, variables, is_embedded=True) as cluster:
            yield cluster


def _register_subprocesses_with(janitor: Janitor) -> AbstractContextManager[object]:
    """Return a context in which every subprocess starts in a new session, which the janitor will kill.

    CI signals a whole process group, and Ray's daemons would otherwise die before the report is written.
    """
    original_init: Any = subprocess.Popen.__init__

    def init_in_new_session(process: Any, *args: Any, **kwargs: Any) -> None:
        """Start a `Popen` in a new process session, and register that session to be killed when this process ends."""
        original_init(process, *args, **kwargs | {"start_new_session": True})
        janitor.kill_session_later(process.pid)

    return patched(subprocess.Popen, __init__=init_in_new_session)


@contextmanager
def _join_cluster(address: str) -> Iterator["Cluster"]:
    """Connect to the running Ray cluster at an address, or at "auto", yield it, and disconnect afterwards."""
    is_local, head = False, None
    if address != "auto":
        host, port = head = _parse_host_and_port(address)
        is_local = host in ("localhost", "::1") or host.startswith("127.")
        try:
            socket.create_connection((host, port), _CONNECT_SECONDS).close()  # Ray would retry for minutes
        except OSError as error:
            raise InfrastructureError(f"no Ray cluster answers at {address}: {error}") from None
    with _set_environment(_NO_USAGE_STATS | _NO_IMPLICIT_ACTIONS | (_LOOPBACK if is_local else {})):
        _init_ray(f"could not join the Ray cluster at {address}", address=address)
    with _monitor_until_shutdown(head, {}, is_embedded=False) as cluster:
        yield cluster


def _init_ray(failure: str, **options: object) -> None:
    """Call `ray.init` without letting it install signal handlers. If it fails, raise with `failure` as the message."""
    import ray

    try:
        # Ray's own handler would exit without a report.
        with patched(signal, signal=lambda number, handler: signal.getsignal(number)):
            ray.init(logging_level=logging.ERROR, log_to_driver=False, **options)
    except Exception as error:
        ray.shutdown()
        raise InfrastructureError(f"{failure}: {error}") from None


@contextmanager
def _monitor_until_shutdown(
    head: tuple[str, int] | None, variables: Mapping[str, str], is_embedded: bool
) -> Iterator["Cluster"]:
    """Yield the connected cluster while threads monitor it, and call `ray.shutdown` afterwards.

    With None for `head`, Ray is asked for the head's host and port.
    """
    import ray

    from .cluster import Cluster

    cluster = Cluster(head or _parse_host_and_port(ray.get_runtime_context().gcs_address), variables, is_embedded)
    cluster.start_monitoring()
    try:
        yield cluster
    finally:
        cluster.close()
        if not cluster.is_lost and not interruption.was_signalled():  # Ray would wait, and the process is about to end
            # Ray would give its own daemons a second to end, which they miss. Nothing of theirs is kept.
            with patched(subprocess.Popen, terminate=subprocess.Popen.kill):
                ray.shutdown()


def _parse_host_and_port(address: str) -> tuple[str, int]:
    """Split HOST:PORT or ray://HOST:PORT into the host and the port. Raise UsageError for anything else."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if parts.hostname and parts.port and parts.scheme in ("", "ray"):
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise UsageError(f"--address (or RAY_ADDRESS): expected HOST:PORT, ray://HOST:PORT or auto, got {address!r}")


def _choose_short_temporary_folder() -> str:
    """Return the usual temporary folder, or /tmp if its path is too long for Ray.

    Ray keeps Unix sockets 70 characters below the folder, and their paths are limited to about 105.
    """
    usual = tempfile.gettempdir()
    return usual if len(usual) <= 20 else "/tmp"


@contextmanager
def _set_environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables. Only HOME is restored after the block, since Ray reads the others again."""
    home = os.environ.get("HOME")
    os.environ.update(values)
    try:
        yield
    finally:
        if home is None:
            os.environ.pop("HOME", None)
        else:
            os.environ["HOME"] = home
