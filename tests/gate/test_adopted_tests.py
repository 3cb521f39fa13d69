"""Pull requests to a library whose tests are adopted. None of them edits the manifest, unless it says so."""

from dataclasses import dataclass, field

import pytest
from support.paths import REPOSITORY
from support.projects import SampleProject

KERNEL, TEST, MANIFEST = "mine/scale.py", "tests/test_scale.py", "suites/manifest.toml"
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


@dataclass
class Story:
    code: int
    # Words of the report. Each edit is a file, what is replaced in it, and by what; or with None, the file's new name.
    words: str
    change: list
    base: list = field(default_factory=list)


STORIES = {
    "a tidied kernel": Story(0, "scale ran: mine/scale.py", [TIDIED]),
    "a wrong line that only the floor can judge": Story(1, "test_shift", [WRONG_SHIFT]),
    "a renamed file and test, another seed and a shifted id": Story(
        0,
        "scale: ",
        [
            TIDIED,
            (TEST, "def test_s", "def test_the_s"),
            (TEST, "seed(0)", "seed(1)"),
            (TEST, "[(300,)]", "[(5,), (300,)]"),
            (TEST, None, "tests/test_scaling.py"),
        ],
    ),
    "a new operator": Story(0, "mine.twice.twice: ", [NEW_KERNEL, NEW_TEST]),
    "a new operator with a fault that its test misses": Story(
        1, "read outside a tensor", [NEW_KERNEL, NEW_TEST, ("mine/twice.py", "mask=at < n) *", "mask=at <= n) *")]
    ),
    "a new kernel without a test": Story(3, "mine/twice.py", [NEW_KERNEL]),
    "a weakened helper": Story(
        1,
        "fails them as they were at the base",
        [WRONG_SHIFT, ("tests/helpers.py", "theirs)\n", "theirs, atol=9, rtol=0)\n")],
    ),
    "a conftest that skips": Story(
        1,
        "fails them as they were at the base",
        [WRONG_SHIFT, ("tests/conftest.py", "", "def pytest_collection_modifyitems(items): del items[1:]")],
    ),
    "an xfail mark": Story(
        1, "test_shift", [WRONG_SHIFT, (TEST, "def test_shift", "@pytest.mark.xfail\ndef test_shift")]
    ),
    "a deselecting argument": Story(
        1, "test_shift", [WRONG_SHIFT, (MANIFEST, "true", 'true, args = ["-k", "not shift"]')]
    ),
    "a reference in the package that goes wrong with the kernel": Story(
        1,
        "not accepted by the base's reference",
        [WRONG, ("mine/eager.py", "0.5", "0.75")],
        base=[NO_SHIFT_TEST],
    ),
    "a size that is dropped with the mask that it needed": Story(
        1,
        "tests:base",
        [(KERNEL, "at, mask=at < n) *", "at) *"), (TEST, "(300,)", "(256,)"), (TEST, "randn(9", "randn(128")],
    ),
    "a meant change of behaviour": Story(0, "accepted", [WRONG_SHIFT, (TEST, "2 + 1", "2 + 2"), accepting("checks")]),
    "a test that is removed with the only run of a branch": Story(3, "y += 1", [NO_SHIFT_TEST]),
    "the same, accepted": Story(0, "", [NO_SHIFT_TEST, accepting("cases", "pytest")]),
    "a removed test whose branch another file runs": Story(
        0, "", [NO_SHIFT_TEST], base=[("tests/test_again.py", "", FILES[TEST])]
    ),
    "a new argument beside an old fault": Story(0, "fail in the same way", NEW_ARGUMENT, base=[WRONG_WHEN_STRIDED]),
    "a new argument, and tests that reach less": Story(3, "y += 1", [*NEW_ARGUMENT, NO_SHIFT_TEST]),
    "a new argument with a new fault": Story(1, "another memory layout", [*NEW_ARGUMENT, WRONG_WHEN_STRIDED]),
    "a new test that shows an old fault": Story(
        0,
        "fails at the base too",
        [("tests/test_more.py", "", FILES[TEST].replace("300", "70"))],
        base=[WRONG_WHEN_STRIDED],
    ),
    "an old failure in a renamed test": Story(
        0, "failing at the base too", [(TEST, "test_shift", "test_shifting")], base=[FAILING_TEST]
    ),
    "a new failure beside an old one": Story(
        1, "as at the base, it fails 1 other test", [WRONG_SHIFT], base=[(TEST, "* 4", "* 5")]
    ),
    "a new failing test": Story(1, "test_more", [("tests/test_more.py", "", "def test_more(): assert 0")]),
    "a file that cannot be imported on either side": Story(
        0, "failing at the base too", [TIDIED], base=[("tests/test_optional.py", "", "import not_installed")]
    ),
    "a silent fall back to torch": Story(
        1, "launches none", [(KERNEL, "    x = x.contiguous()\n", "    return x * 2 + shift\n")]
    ),
    "code that makes a test skip": Story(
        3,
        "ran at the base, and do not now",
        [("mine/__init__.py", "True", "False")],
        base=[
            ("mine/__init__.py", "", "SHIFTS = True"),
            (TEST, "def test_shift", "import mine\n@pytest.mark.skipif(not mine.SHIFTS, reason='no')\ndef test_shift"),
        ],
    ),
    "code that keeps a file from being collected": Story(
        3,
        "is skipped now",
        [("mine/__init__.py", "[]", "['test_scale.py']")],
        base=[
            ("mine/__init__.py", "", "BROKEN = []"),
            ("tests/conftest.py", "", "from mine import BROKEN as collect_ignore"),
        ],
    ),
    "a wrapper whose tests are for another device": Story(
        3,
        "no case judged the values",
        [(KERNEL, "empty_like", "zeros_like")],
        base=[(MANIFEST, "true", 'true, devices = ["cuda"]')],
    ),
    "a wrapper that only skipped tests call": Story(
        3,
        "no case judged the values of tests/test_scale.py",
        [(KERNEL, "empty_like", "zeros_like")],
        base=[(TEST, "import scale\n", "import scale\npytestmark = pytest.mark.skip('needs two GPUs')\n")],
    ),
    "a waiver in the entry": Story(
        1, "waived for layout", [(MANIFEST, ':scale"', ':scale"\nwaive = [{ check = "layout", reason = "R" }]')]
    ),
    "a folder that is no longer adopted": Story(
        1, "no longer adopted", [(MANIFEST, FILES[MANIFEST], 'tests = "tests"')]
    ),
    "a slowdown behind a smaller test": Story(
        1,
        "bytes copied",
        [(KERNEL, "x.contiguous()", "x.contiguous().clone()"), (TEST, "(5000,)", "(50,)")],
        base=[(TEST, "(300,)", "(5000,)")],
    ),
}


def apply(project, edits):
    for path, old, new in edits:
        if old is None:
            (project.root / path).rename(project.root / new)
        elif old:
            project.edit(path, old, new)
        else:
            project.write(path, new)


def pull_request(folder, base, change):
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
    assert project.kernelgate("gate", "--base", "main", "--workers", "0", PYTHONPATH=as_if_installed).code == 1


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
    finished = pull_request(tmp_path, story.base, story.change).kernelgate("gate", "--base", "main", "--workers", "0")
    assert (finished.code, story.words in finished.stdout) == (story.code, True), finished.stdout + finished.stderr
