"""Pull requests to a library whose tests are adopted. None of them edits the manifest, unless it says so."""

import signal

import pytest
from support import forked
from support.commands import Finished, environment
from support.paths import REPOSITORY
from support.projects import MANIFEST, SampleProject
from support.stories import Story, assert_ends_as_told

from kernelgate.records.faults import FaultKind

KERNEL, TEST = "mine/scale.py", "tests/test_scale.py"
FILES = {
    MANIFEST: 'tests = [{ path = "tests", adopt = true }]\n[ops.scale]\nkernel = "mine.scale:scale"\n',
    "mine/__init__.py": "",
    "mine/eager.py": "def half(x): return x * 0.5\n",
    KERNEL: """\
import torch, triton, triton.language as tl

@triton.jit
def _scale(x_ptr, y_ptr, n, SHIFT: tl.constexpr):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    y = tl.load(x_ptr + at, mask=at < n) * 2
    if SHIFT:
        y += 1
    tl.store(y_ptr + at, y, mask=at < n)

def scale(x, shift=False):
    x = x.contiguous()
    y = torch.empty_like(x)
    _scale[(triton.cdiv(len(x), 128),)](x, y, len(x), shift)
    return y
""",
    "tests/helpers.py": "import torch\ndef close(ours, theirs): torch.testing.assert_close(ours, theirs)\n",
    TEST: """\
import pytest, torch
from helpers import close
from mine.eager import half
from mine.scale import scale

@pytest.mark.parametrize("shape", [(300,)])
def test_scale(shape):
    torch.manual_seed(0)
    x = torch.randn(shape, device="cuda")
    close(scale(x), half(x) * 4)

def test_shift():
    x = torch.randn(9, device="cuda")
    with torch.autocast("cuda"):  # so only the test itself can judge it
        close(scale(x, shift=True), x * 2 + 1)
""",
}
TIDIED = (KERNEL, "mask=at < n) * 2", "mask=at < n) * 2.0")
WRONG = (KERNEL, "mask=at < n) * 2", "mask=at < n) * 3")
WRONG_SHIFT = (KERNEL, "y += 1", "y += 2")
WRONG_WHEN_STRIDED = (KERNEL, "    x = x.contiguous()\n", "")
FAILING_TEST = (TEST, "x * 2 + 1", "x * 2 + 7")
NEW_ARGUMENT = [(KERNEL, "scale(x, shift", "scale(x, mode, shift"), (TEST, "close(scale(x", "close(scale(x, 'a'")]
NEW_KERNEL = ("mine/twice.py", "", FILES[KERNEL].replace("scale", "twice"))
NEW_TEST = ("tests/test_twice.py", "", FILES[TEST].replace("scale", "twice"))
NO_SHIFT_TEST = (TEST, "def test_shift", "def untested_shift")


def accepting(kind, op="scale"):
    return MANIFEST, "[ops.scale]", f'[[accept]]\nop = "{op}"\nweakens = ["{kind}"]\nreason = "Meant"\n[ops.scale]'


# Each edit is a file, what is replaced in it, and by what; or with None, the file's new name.
STORIES = {
    "a tidied kernel": Story(0, [TIDIED], says="scale ran: mine/scale.py"),
    "a wrong line that only the floor can judge": Story(
        1, [WRONG_SHIFT], says="test_shift", check="tests/test_scale.py::test_shift"
    ),
    "a renamed file and test, another seed and a shifted id": Story(
        0,
        [
            TIDIED,
            (TEST, "def test_s", "def test_the_s"),
            (TEST, "seed(0)", "seed(1)"),
            (TEST, "[(300,)]", "[(5,), (300,)]"),
            (TEST, None, "tests/test_scaling.py"),
        ],
        says="scale: ",
    ),
    "a new operator": Story(0, [NEW_KERNEL, NEW_TEST], says="mine.twice.twice: "),
    "a new operator with a fault that its test misses": Story(
        1,
        [NEW_KERNEL, NEW_TEST, ("mine/twice.py", "mask=at < n) *", "mask=at <= n) *")],
        says="read outside a tensor",
        fault=FaultKind.READ_OUTSIDE,
    ),
    "a new kernel without a test": Story(3, [NEW_KERNEL], says="mine/twice.py", gap="kernel_not_run"),
    "a weakened helper": Story(
        1,
        [WRONG_SHIFT, ("tests/helpers.py", "theirs)\n", "theirs, atol=9, rtol=0)\n")],
        says="fails them as they were at the base",
        check="tests/test_scale.py::test_shift",
    ),
    "a conftest that skips": Story(
        1,
        [WRONG_SHIFT, ("tests/conftest.py", "", "def pytest_collection_modifyitems(items): del items[1:]")],
        says="fails them as they were at the base",
        check="tests/test_scale.py::test_shift",
    ),
    "an xfail mark": Story(
        1,
        [WRONG_SHIFT, (TEST, "def test_shift", "@pytest.mark.xfail\ndef test_shift")],
        says="test_shift",
        check="tests/test_scale.py::test_shift",
    ),
    "a deselecting argument": Story(
        1,
        [WRONG_SHIFT, (MANIFEST, "true", 'true, args = ["-k", "not shift"]')],
        says="test_shift",
        check="tests/test_scale.py::test_shift",
    ),
    "a reference in the package that goes wrong with the kernel": Story(
        1,
        [WRONG, ("mine/eager.py", "0.5", "0.75")],
        base=[NO_SHIFT_TEST],
        says="not accepted by the base's reference",
        reason="weakened",
    ),
    "a size that is dropped with the mask that it needed": Story(
        1,
        [(KERNEL, "at, mask=at < n) *", "at) *"), (TEST, "(300,)", "(256,)"), (TEST, "randn(9", "randn(128")],
        says="tests:base",
        fault=FaultKind.READ_OUTSIDE,
    ),
    "a meant change of behaviour": Story(
        0, [WRONG_SHIFT, (TEST, "2 + 1", "2 + 2"), accepting("checks")], says="accepted"
    ),
    "a test that is removed with the only run of a branch": Story(
        3, [NO_SHIFT_TEST], says="y += 1", gap="no_longer_tested"
    ),
    "the same, accepted": Story(0, [NO_SHIFT_TEST, accepting("cases", "pytest")]),
    "a removed test whose branch another file runs": Story(
        0, [NO_SHIFT_TEST], base=[("tests/test_again.py", "", FILES[TEST])]
    ),
    "a new argument beside an old fault": Story(
        0, NEW_ARGUMENT, base=[WRONG_WHEN_STRIDED], says="fail in the same way"
    ),
    "a new argument, and tests that reach less": Story(
        3, [*NEW_ARGUMENT, NO_SHIFT_TEST], says="y += 1", gap="no_longer_tested"
    ),
    "a new argument with a new fault": Story(
        1, [*NEW_ARGUMENT, WRONG_WHEN_STRIDED], says="another memory layout", fault=FaultKind.WRONG_WITH_LAYOUT
    ),
    "a new test that shows an old fault": Story(
        0,
        [("tests/test_more.py", "", FILES[TEST].replace("300", "70"))],
        base=[WRONG_WHEN_STRIDED],
        says="fails at the base too",
    ),
    "an old failure in a renamed test": Story(
        0, [(TEST, "test_shift", "test_shifting")], base=[FAILING_TEST], says="failing at the base too"
    ),
    "a new failure beside an old one": Story(
        1,
        [WRONG_SHIFT],
        base=[(TEST, "* 4", "* 5")],
        says="as at the base, it fails 1 other test",
        reason="worse_than_base",
        check="tests/test_scale.py::test_shift",
    ),
    "a new failing test": Story(
        1,
        [("tests/test_more.py", "", "def test_more(): assert 0")],
        says="test_more",
        check="tests/test_more.py::test_more",
    ),
    "a file that cannot be imported on either side": Story(
        0, [TIDIED], base=[("tests/test_optional.py", "", "import not_installed")], says="failing at the base too"
    ),
    "a library that needs a package which is missing on both sides": Story(
        3,
        [(KERNEL, "    return y", "    return -y")],
        base=[("mine/__init__.py", "", "import not_installed")],
        says="none of the adopted tests can run on this machine",
        gap="not_judged",
    ),
    "a silent fall back to torch": Story(
        1,
        [(KERNEL, "    x = x.contiguous()\n", "    return x * 2 + shift\n")],
        says="launches none",
        reason="fell_back",
    ),
    "code that makes a test skip": Story(
        3,
        [("mine/__init__.py", "True", "False")],
        base=[
            ("mine/__init__.py", "", "SHIFTS = True"),
            (TEST, "def test_shift", "import mine\n@pytest.mark.skipif(not mine.SHIFTS, reason='no')\ndef test_shift"),
        ],
        says="ran at the base, and do not now",
        reason="newly_skipped",
    ),
    "code that keeps a file from being collected": Story(
        3,
        [("mine/__init__.py", "[]", "['test_scale.py']")],
        base=[
            ("mine/__init__.py", "", "BROKEN = []"),
            ("tests/conftest.py", "", "from mine import BROKEN as collect_ignore"),
        ],
        says="is skipped now",
        reason="newly_skipped",
    ),
    "a wrapper whose tests are for another device": Story(
        3,
        [(KERNEL, "empty_like", "zeros_like")],
        base=[(MANIFEST, "true", 'true, devices = ["cuda"]')],
        says="no case judged the values",
        gap="not_judged",
    ),
    "a wrapper that only skipped tests call": Story(
        3,
        [(KERNEL, "empty_like", "zeros_like")],
        base=[(TEST, "import scale\n", "import scale\npytestmark = pytest.mark.skip('needs two GPUs')\n")],
        says="no case judged the values of tests/test_scale.py",
        gap="not_judged",
    ),
    "a new function beside one that only skipped tests call": Story(
        0,
        [("mine/eager.py", "def half", "import math\ndef third(x): return x / 3\ndef half")],
        base=[(TEST, "import scale\n", "import scale\npytestmark = pytest.mark.skip('needs two GPUs')\n")],
        says="tests/test_scale.py ran",
    ),
    "a waiver in the entry": Story(
        1,
        [(MANIFEST, ':scale"', ':scale"\nwaive = [{ check = "layout", reason = "R" }]')],
        says="waived for layout",
        reason="weakened",
    ),
    "a folder that is no longer adopted": Story(
        1, [(MANIFEST, FILES[MANIFEST], 'tests = "tests"')], says="no longer adopted", reason="weakened"
    ),
    "a slowdown behind a smaller test": Story(
        1,
        [(KERNEL, "x.contiguous()", "x.contiguous().clone()"), (TEST, "(5000,)", "(50,)")],
        base=[(TEST, "(300,)", "(5000,)")],
        says="bytes copied",
        regressed="bytes_copied",
    ),
}


def apply(project, edits):
    """Make edits in a project. One that replaces the empty text writes the whole file."""
    for path, old, new in edits:
        if old is None:
            (project.root / path).rename(project.root / new)
        elif old:
            project.edit(path, old, new)
        else:
            project.write(path, new)


def pull_request(folder, base, change):
    """Return the library with the edits `base` committed, and the edits `change` in its working tree."""
    project = SampleProject(folder)
    for path, text in FILES.items():
        project.write(path, text)
    apply(project, base)
    project.commit()
    apply(project, change)
    return project


def test_a_process_that_a_test_starts_imports_its_own_sides_code(tmp_path):
    program = "from mine.eager import half; assert half(2) == 1"
    test = f"import subprocess, sys\ndef test_it(): subprocess.run([sys.executable, '-Pc', {program!r}], check=True)"
    project = pull_request(tmp_path, [(TEST, "", test)], [("mine/eager.py", "0.5", "0.75")])
    as_if_installed = f"{REPOSITORY / 'src'}:{tmp_path}"
    finished = project.kernelgate("gate", "--base", "main", "--workers", "0", PYTHONPATH=as_if_installed)
    finished.assert_outcome(1, check="tests/test_scale.py::test_it")


def test_a_comment_does_not_even_import_the_tests(tmp_path):
    marker = tmp_path / "imported"
    leaves_a_mark = (TEST, "import pytest, torch", f"import pytest, torch; open({str(marker)!r}, 'w').close()")
    project = pull_request(tmp_path / "library", [leaves_a_mark], [(KERNEL, "import torch", "# Why\nimport torch")])
    assert (project.gate("--workers", "0").code, marker.exists()) == (0, False)


def test_test_files_share_a_process_while_the_gate_finds_out_what_they_use(tmp_path):
    log = tmp_path / "imports"
    logs_its_import = ("tests/helpers.py", "import torch", f"import torch; print(file=open({str(log)!r}, 'a'))")
    copies = [(f"tests/test_copy_{number}.py", "", FILES[TEST]) for number in range(3)]
    unused = ("mine/unused.py", "", "def unused(): return 1")
    project = pull_request(tmp_path / "library", [logs_its_import, unused, *copies], [(unused[0], "1", "2")])
    assert (project.gate("--workers", "1").code, log.read_text()) == (0, "\n")


def test_each_gate_runs_the_bases_tests_afresh(tmp_path):
    log = tmp_path / "runs"
    test = "from mine.eager import half\ndef test_half():\n"
    test += f"    print('head' if 'library' in __file__ else 'base', file=open({str(log)!r}, 'a'))\n"
    test += "    import pytest; half(2) or pytest.skip(); assert half(2) == 1"
    project = pull_request(tmp_path / "library", [(TEST, "", test)], [])

    def gate(body):
        project.write("mine/eager.py", f"def half(x): return {body}\n")
        log.write_text("")
        return project.gate("--workers", "0").code, "base" in log.read_text()

    assert [gate(body) for body in ("x / 2", "0.5 * x", "0", "x")] == [(0, True), (0, True), (3, True), (1, True)]


def test_a_skip_that_the_base_had_on_a_broken_machine_excuses_no_later_change(tmp_path):
    dataset = tmp_path / "dataset"
    test = "import os, pytest\nfrom mine.eager import half\ndef test_other(): assert half(0) == 0\ndef test_half():\n"
    test += f"    if not (os.path.exists({str(dataset)!r}) and half(2)): pytest.skip()\n    assert half(2) == 1"
    project = pull_request(tmp_path / "library", [(TEST, "", test)], [("mine/eager.py", "x * 0.5", "x / 2")])
    assert project.gate("--workers", "0").code == 0
    dataset.touch()
    project.edit("mine/eager.py", "x / 2", "0")
    project.gate("--workers", "0").assert_outcome(3, reason="newly_skipped")


def test_the_other_commands_take_adopted_cases_too(tmp_path):
    project, case = pull_request(tmp_path, [], []), "scale/dtype:float32/x:[300]"
    mutated = project.kernelgate("mutate", "--workers", "1")
    assert [result["id"] for result in mutated.run["results"]] == [case]
    assert "were killed" in mutated.stdout
    assert [gap["cause"] for gap in project.kernelgate("explore", "--workers", "0").run["gaps"]] == ["not_varied"]
    for edit in (TIDIED, (KERNEL, "* 2.0", "* 3.0")):
        apply(project, [edit])
        project.commit()
    found = project.kernelgate("bisect", "--good", "HEAD~2", "--case", case, "--workers", "0")
    assert f"First bad commit: {project.git('rev-parse', 'HEAD')}" in found.stdout, found


@pytest.mark.parametrize("name", STORIES)
def test_the_gate_on(name, tmp_path):
    story = STORIES[name]
    assert_ends_as_told(pull_request(tmp_path, story.base, story.change).gate("--workers", "0", "-v"), story)


LOGS_ITS_RUN = """\
from mine.scale import scale

def test_log():
    assert scale
    print(__file__, file=open({log!r}, "a"))
"""
STOPS_ONCE = """\
import os, signal
from mine.scale import scale

def test_stop():
    assert scale
    if not os.path.exists({marker!r}):
        open({marker!r}, "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_resumed_gate_remembers_how_each_test_file_ended(tmp_path):
    story, log = STORIES["a wrapper that only skipped tests call"], tmp_path / "runs"
    more_tests = [
        ("tests/test_log.py", "", LOGS_ITS_RUN.format(log=str(log))),
        ("tests/test_stop.py", "", STOPS_ONCE.format(marker=str(tmp_path / "stopped"))),
    ]
    project = pull_request(tmp_path / "library", [*story.base, *more_tests], story.change)

    def gate(*flags):
        words = ["gate", "--base", "main", "--workers", "0", "--out", str(tmp_path / "out"), *flags]
        return Finished(*forked.run(project.root, words, "cpu", environment(), 120), tmp_path / "out")

    assert gate().code == -signal.SIGKILL
    assert_ends_as_told(gate("--resume"), story)
    assert log.read_text().splitlines().count(str(project.root / "tests/test_log.py")) == 1
