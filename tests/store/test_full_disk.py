"""What stored files look like after a write that ran out of space."""

import json
import subprocess
import sys

from support.commands import environment


def test_a_full_disk_leaves_the_old_file_and_a_whole_journal(tmp_path):
    program = """
import resource, signal, sys
from pathlib import Path
from kernelgate.errors import InfrastructureError
from kernelgate.records.result import Result
from kernelgate.store import files
from kernelgate.store.journal import JournalHeader, Journal, JournalLine

signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
files.write(Path("kept"), b"old")
journal = Journal(Path("journal"), JournalHeader({}, {}), resume=False)
journal.add(JournalLine({}, Result("a", "perf", "a", {}, "cpu", "new", "")))
writes = [lambda: files.write(Path("kept"), b"x" * 2000), lambda: journal.add(JournalLine({"x": "x" * 2000}, None))]
for write in writes:
    try:
        write()
    except InfrastructureError as error:
        print(error)
"""
    done = subprocess.run(
        [sys.executable, "-Bc", program], cwd=tmp_path, env=environment(), capture_output=True, text=True
    )
    assert done.stdout.count("cannot be written") == 2, done
    assert {path.name for path in tmp_path.iterdir()} == {"kept", "journal"}
    assert (tmp_path / "kept").read_text() == "old"
    assert len([json.loads(line) for line in (tmp_path / "journal").read_text().splitlines()]) == 2
