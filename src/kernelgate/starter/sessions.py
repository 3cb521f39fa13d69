"""kernelgate's commands as nox sessions, in the current environment: nox -s gate -- --base main"""

import sys

import nox


def _add_session(command: str, default: bool) -> None:
    """Define a nox session that runs one kernelgate command. If `default`, a bare `nox` runs it too."""

    @nox.session(name=command, venv_backend="none", default=default)
    def run(session: nox.Session) -> None:
        """Run the kernelgate command of this name, with the arguments that follow `--`."""
        # The timeout leaves a cancelled run the time to write its report.
        session.run(sys.executable, "-m", "kernelgate", command, *session.posargs, interrupt_timeout=10)


for _command in ("correctness", "perf", "gate", "dashboard"):
    _add_session(_command, default=_command in ("correctness", "perf"))
