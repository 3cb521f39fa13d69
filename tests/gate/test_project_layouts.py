"""Gates on projects laid out as real ones are: installed, generated, compiled, and checked out as CI does."""

import os
import shutil
import sys

import pytest
from support.commands import environment
from support.fake_device import (
    DOUBLE,
    REFERENCE_SOURCE,
    STARTING_FILES,
    FakeDeviceProject,
    kernel_source,
    operator_entry,
)
from support.projects import MANIFEST, SampleProject, sample_entry

from kernelgate.records.faults import FaultKind

SLOW, HARMLESS = kernel_source(cost="cost(200)"), kernel_source("x * 2")
IN_SRC = dict.fromkeys(STARTING_FILES) | {
    f"src/{name}": text for name, text in STARTING_FILES.items() if name != MANIFEST
}
IN_SRC[MANIFEST] = operator_entry()
BUILD = "cc -shared -fPIC csrc/a.c -o mine/a.so"
COMPILED = {
    ".gitignore": "*.so",
    "csrc/a.c": "int microseconds(void) { return 100; }",
    DOUBLE: kernel_source(
        cost="cost(lib.microseconds())", before="import ctypes\nlib = ctypes.CDLL(__file__[:-9] + 'a.so')"
    ),
}
EDITABLE_FINDER = """
import importlib.util, sys
class Finder:
    def find_spec(name, path, target=None):
        return importlib.util.spec_from_file_location(name, {init!r}) if name == "mine" else None
sys.meta_path.append(Finder)
from mine.double import double
"""


def started(tmp_path, files=None, then=""):
    project = FakeDeviceProject(tmp_path / "project", files)
    project.shell(then)
    project.commit()
    return project


def on_the_path(project, folder):
    project.variables["PYTHONPATH"] = os.pathsep.join([str(folder), environment()["PYTHONPATH"]])


def install(project, package="src/mine"):
    site = project.root.with_name("site-packages")
    shutil.copytree(project.root / package, site / "mine", dirs_exist_ok=True)
    on_the_path(project, site)


def speed(finished):
    assert (finished.out / "run.json").exists(), finished
    result = finished.result("double", "perf")
    return finished.code, result["verdict"], result.get("reason")


@pytest.mark.parametrize("how", ["copy", "path", "finder", "links"])
def test_each_side_runs_its_own_code_however_the_project_is_installed(tmp_path, how):
    project = started(tmp_path, IN_SRC | ({MANIFEST: operator_entry(kernel="hook:double")} if how == "finder" else {}))
    project.change({f"src/{DOUBLE}": SLOW})
    if how == "finder":
        (tmp_path / "hook.py").write_text(EDITABLE_FINDER.format(init=str(project.root / "src/mine/__init__.py")))
        on_the_path(project, tmp_path)
    elif how == "links":  # a strict editable install
        project.shell("mkdir links && echo '*' > links/.gitignore && ln -s ../src/mine links")
        on_the_path(project, project.root / "links")
    elif how == "copy":
        install(project)
    else:
        on_the_path(project, project.root / "src")
    assert speed(project.gate()) == (1, "regressed", None)


def test_a_copy_that_was_installed_before_the_change_is_no_pass(tmp_path):
    project = started(tmp_path, IN_SRC)
    install(project)
    project.change({f"src/{DOUBLE}": SLOW})
    finished = project.gate()
    assert (finished.code, {each["reason"] for each in finished.run["results"]}) == (3, {"wrong_code"})
    assert "install or build the project again" in finished.stdout


def test_the_base_borrows_a_version_file(tmp_path):
    files = {".gitignore": "_version.py", "mine/_version.py": "V = 1", "mine/__init__.py": "from ._version import V"}
    project = started(tmp_path, files)
    project.change({DOUBLE: HARMLESS})
    assert speed(project.gate()) == (0, "unchanged", None)


def test_a_script_that_generates_a_module_selects_its_users(tmp_path):
    script = "open('mine/made.py', 'w').write('FACTOR = {}')"
    files = {".gitignore": "made.py", "gen.py": script.format(2)}
    project = started(tmp_path, files | {DOUBLE: kernel_source("x * FACTOR", before="from .made import FACTOR")})
    project.change({"gen.py": script.format(3)})
    project.shell(f"{sys.executable} gen.py")
    finished = project.gate()
    finished.assert_outcome(1, fault=FaultKind.WRONG_VALUES)
    assert "gen.py may generate or serve" in finished.stdout


def test_a_base_that_silently_goes_without_a_generated_file_is_not_compared(tmp_path):
    falls_back = "try:\n    from .made import US\nexcept ImportError:\n    US = 900"
    files = {
        ".gitignore": "made.py",
        "mine/made.py": "US = 100",
        DOUBLE: kernel_source(cost="cost(US)", before=falls_back),
    }
    project = started(tmp_path, files)
    project.edit(DOUBLE, "cost(US)", "cost(2 * US)")
    assert speed(project.gate()) == (3, "undecided", "base_unusable")


def test_the_base_is_built_once_for_a_commit_and_knows_its_tags(tmp_path):
    command = f"{BUILD} && git describe --tags >> {tmp_path / 'builds'}"
    project = started(tmp_path, COMPILED | {MANIFEST: f'build = "{command}"\n{operator_entry()}'})
    project.git("tag", "v1")
    for microseconds, expected in (("200", (1, "regressed", None)), ("50 + 50", (0, "unchanged", None))):
        project.change({"csrc/a.c": COMPILED["csrc/a.c"].replace("100", microseconds)})
        project.shell(BUILD)
        assert speed(project.gate()) == expected
    assert (tmp_path / "builds").read_text() == "v1\n"


def test_a_build_that_fails_has_its_log_in_the_report(tmp_path):
    project = started(
        tmp_path, COMPILED | {MANIFEST: f'build = "echo no $((6 * 7)) here; false"\n{operator_entry()}'}, BUILD
    )
    finished = project.gate()
    assert speed(finished) == (3, "undecided", "base_unusable")
    assert all("no 42 here" in (finished.out / name).read_text() for name in ("summary.md", "report.html"))


@pytest.mark.parametrize(("microseconds", "code", "verdict"), [("200", 1, "regressed"), ("0x64", 0, "unchanged")])
def test_without_a_build_the_stored_baseline_decides(tmp_path, microseconds, code, verdict):
    project = started(tmp_path, COMPILED, BUILD)
    project.kernelgate("perf", "--accept")
    project.commit()
    project.edit("csrc/a.c", "100", microseconds)
    project.shell(BUILD)
    finished = project.gate()
    assert speed(finished) == (code, verdict, "stored_baseline")
    assert code or "compared with the stored baseline" in finished.run["reasons"][0]


def test_a_work_tree_that_was_not_built_again_is_no_pass(tmp_path):
    project = started(tmp_path, COMPILED | {MANIFEST: f'build = "{BUILD}"\n{operator_entry()}'}, BUILD)
    project.edit("csrc/a.c", "100", "200")
    assert {each["reason"] for each in project.gate().run["results"]} == {"stale_build"}


GENERATOR = """
import pathlib, sys
from mine.sizes import ONE
text = open("template.txt").read().format(ONE * 2 + len(sys.argv) - 1)
made = pathlib.Path("mine/made.py")
if not made.exists() or made.read_text() != text:
    made.write_text(text)
"""
GENERATED = {
    ".gitignore": "made.py\n__pycache__",
    "gen.py": GENERATOR,
    "template.txt": "FACTOR = {}",
    "mine/sizes.py": "ONE = 1",
    DOUBLE: kernel_source("x * FACTOR", before="from .made import FACTOR\nfrom . import sizes"),
    MANIFEST: f'build = "python -B gen.py"\n{operator_entry()}',
}
GENERATE = f"{sys.executable} -B gen.py"


def reasons(finished):
    return finished.code, {result.get("reason") for result in finished.run["results"]}


@pytest.mark.parametrize(
    "edit",
    [
        ("gen.py", "* 2", "* 3"),
        ("template.txt", "{}", "{} + 1"),
        ("mine/sizes.py", "1", "2"),
        (MANIFEST, "gen.py", "gen.py --more"),
    ],
    ids=["the script", "its template", "a module that it imports", "its flags"],
)
def test_a_module_that_was_not_generated_again_is_no_pass(tmp_path, edit):
    project = started(tmp_path, GENERATED, GENERATE)
    project.edit(*edit)
    finished = project.gate()
    assert reasons(finished) == (3, {"stale_build"})
    assert f"mine/made.py is not what `build` makes now that the change edits {edit[0]}" in finished.stdout


def test_a_stale_module_is_found_although_a_cache_gave_it_a_new_time(tmp_path):
    project = started(tmp_path, GENERATED, GENERATE)
    project.edit("gen.py", "* 2", "* 3")
    project.shell("touch mine/made.py")
    assert reasons(project.gate()) == (3, {"stale_build"})


def test_stale_data_that_a_call_reads_is_no_pass(tmp_path):
    files = {
        ".gitignore": "made.txt",
        "factor.in": "2",
        DOUBLE: kernel_source("x * int(open('made.txt').read())"),
        MANIFEST: f'build = "cp factor.in made.txt"\n{operator_entry()}',
    }
    project = started(tmp_path, files, "cp factor.in made.txt")
    project.change({"factor.in": "3"})
    assert reasons(project.gate()) == (3, {"stale_build"})


def test_an_edit_of_a_generator_passes_if_it_leaves_the_module_as_it_is(tmp_path):
    project = started(tmp_path, GENERATED, GENERATE)
    project.edit("gen.py", "ONE * 2", "ONE + ONE")
    project.shell(GENERATE)
    assert speed(project.gate()) == (0, "unchanged", None)


def test_a_library_that_records_its_folder_is_not_stale_after_an_edit_that_is_no_part_of_it(tmp_path):
    build = f"{BUILD} -g"
    project = started(tmp_path, COMPILED | {MANIFEST: f'build = "{build}"\n{operator_entry()}'}, build)
    project.change({"csrc/unused.h": "int unused;"})
    assert speed(project.gate()) == (0, "unchanged", None)


def test_without_a_build_command_the_times_of_files_decide(tmp_path):
    project = started(tmp_path, GENERATED | {MANIFEST: operator_entry(perf="")}, GENERATE)
    project.edit("gen.py", "ONE * 2", "ONE + ONE")
    finished = project.gate()
    assert reasons(finished) == (3, {"stale_build"})
    assert "mine/made.py is older than gen.py" in finished.stdout
    project.shell("touch mine/made.py")
    assert reasons(project.gate()) == (0, {None})


WITH_A_HELPER = {
    MANIFEST: None,
    "mine/plain.py": f"{REFERENCE_SOURCE}def factor(): return 2\ndef microseconds(): return 100\n",
    DOUBLE: kernel_source("x * plain.factor()", cost="cost(plain.microseconds())", before="from . import plain"),
}


@pytest.mark.parametrize(("old", "new", "verdict"), [("return 2", "return 3", "failed"), ("100", "200", "regressed")])
def test_a_base_without_a_manifest_runs_its_own_helpers(tmp_path, old, new, verdict):
    project = started(tmp_path, WITH_A_HELPER)
    project.change({MANIFEST: operator_entry()})
    project.edit("mine/plain.py", old, new)
    finished = project.gate()
    assert finished.code == 1
    assert (verdict, None) in {(result["verdict"], result.get("reason")) for result in finished.run["results"]}


def test_a_base_without_a_manifest_gets_the_makers_that_the_change_adds_to_an_old_file(tmp_path):
    project = started(tmp_path, WITH_A_HELPER)
    project.edit("mine/plain.py", "def inputs", "def make")
    manifest = operator_entry().replace("mine.plain:inputs", "suites.makers:make")
    project.change({MANIFEST: manifest, "suites/makers.py": "from mine.plain import make"})
    assert speed(project.gate()) == (0, "unchanged", None)


def test_a_base_whose_kernel_picks_up_a_lent_file_excuses_nothing(tmp_path):
    optional = "try:\n    from .tuned import FACTOR\nexcept ImportError:\n    FACTOR = 2"
    project = started(tmp_path, {MANIFEST: None, DOUBLE: kernel_source("x * FACTOR", before=optional)})
    project.change({MANIFEST: operator_entry(), "mine/tuned.py": "FACTOR = 3"})
    finished = project.gate()
    finished.assert_outcome(1, fault=FaultKind.WRONG_VALUES)
    assert finished.result("double", "correctness").get("reason") != "fails_at_base"


def test_bisecting_runs_each_commits_own_helpers(tmp_path):
    project = started(tmp_path, WITH_A_HELPER | {MANIFEST: operator_entry()})
    good = project.git("rev-parse", "HEAD")
    project.edit("mine/plain.py", "return 2", "return 3")
    project.commit()
    culprit = project.git("rev-parse", "HEAD")
    project.change({"README.md": "Words"})
    project.commit()
    finished = project.kernelgate("bisect", "--good", good, "--case", "double/n:100")
    assert f"First bad commit: {culprit}" in finished.stdout


@pytest.mark.parametrize("place", [{"before": "{}"}, {"cost": "{}; cost()"}], ids=["on import", "when it is called"])
def test_one_installed_library_on_both_sides_is_no_pass(tmp_path, place):
    library = tmp_path / "a.so"
    loads = {key: text.format(f"import ctypes; ctypes.CDLL({str(library)!r})") for key, text in place.items()}
    project = started(tmp_path, COMPILED | {DOUBLE: kernel_source(**loads)})
    project.edit("csrc/a.c", "100", "200")
    project.shell(f"cc -shared -fPIC csrc/a.c -o {library}")
    assert speed(project.gate()) == (3, "undecided", "wrong_code")


def test_a_link_is_followed_to_the_file_that_changed(tmp_path):
    files = {"shared/us.py": "US = 100", DOUBLE: kernel_source(cost="cost(US)", before="from .linked import US")}
    project = started(tmp_path, files, "ln -s ../shared/us.py mine/linked.py")
    project.change({"shared/us.py": "US = 200"})
    assert speed(project.gate()) == (1, "regressed", None)


def clone(project, *options):
    other = FakeDeviceProject.__new__(FakeDeviceProject)
    vars(other).update(vars(project), root=project.root.with_name("clone"))
    project.git("-c", "protocol.file.allow=always", "clone", "-q", *options, project.root.as_uri(), str(other.root))
    other.git("branch", "-q", "main", "origin/main")
    return other


def on_a_branch(project, files):
    project.git("checkout", "-q", "-b", "change")
    project.change(files)
    project.commit()


def test_a_shallow_submodule_is_fetched_at_the_bases_commit(tmp_path):
    library = FakeDeviceProject(tmp_path / "inner/library", {"us.py": "US = 100"})
    library.commit()
    project = started(tmp_path, {DOUBLE: kernel_source(cost="cost(US)", before="from vendor.us import US")})
    project.git("-c", "protocol.file.allow=always", "submodule", "-q", "add", library.root.as_uri(), "vendor")
    project.commit()
    library.change({"us.py": "US = 200"})
    library.commit()
    project.git("-C", "vendor", "-c", "protocol.file.allow=always", "pull", "-q")
    on_a_branch(project, {})
    assert speed(clone(project, "--recurse-submodules", "--shallow-submodules").gate()) == (1, "regressed", None)


def test_a_partial_and_sparse_clone(tmp_path):
    project = started(tmp_path)
    project.git("config", "uploadpack.allowFilter", "true")
    on_a_branch(project, {DOUBLE: SLOW})
    partial = clone(project, "--filter=blob:none")
    partial.git("sparse-checkout", "set", "mine", "suites")
    assert speed(partial.gate()) == (1, "regressed", None)


@pytest.mark.skipif(not shutil.which("git-lfs"), reason="needs Git LFS")
@pytest.mark.parametrize("changed", [{"us.bin": "200"}, {DOUBLE: kernel_source(cost="cost(200)")}])
def test_large_files_are_filled_in(tmp_path, changed):
    files = {"us.bin": "100", DOUBLE: kernel_source(cost="cost(int(open('us.bin').read()))")}
    project = started(tmp_path, files, "git init -q -b main && git lfs install --local && git lfs track '*.bin'")
    on_a_branch(project, changed)
    if DOUBLE in changed:  # as in CI, which fetches only the objects of the commit that it checks out
        shutil.rmtree(project.root / ".git/lfs/objects")
    assert speed(project.gate()) == (1, "regressed", None)


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give files away")
def test_a_checkout_that_another_user_owns(tmp_path):
    project = started(tmp_path)
    project.change({DOUBLE: SLOW})
    project.shell("chown -R 4321 .")
    assert speed(project.gate()) == (1, "regressed", None)


def test_a_read_only_checkout_keeps_its_state_in_the_users_cache(tmp_path):
    project = SampleProject(tmp_path / "project", sample_entry("sound", "sound", correctness="grid.n = 8"))
    project.commit()
    read_only = 'mount --bind . . && mount -o remount,ro,bind "$PWD" && cd "$PWD" && exec "$@"'
    prefix = ["unshare", "-rm", "sh", "-c", read_only, "sh"]
    done = project.run_verbatim(
        "gate", "--base", "main", "--device", "cpu", "--workers", "0", prefix=prefix, XDG_CACHE_HOME=str(tmp_path)
    )
    if "unshare:" in done.stderr or "mount:" in done.stderr:
        pytest.skip("needs a mount namespace")
    assert done.returncode == 0, done
    assert len(list(tmp_path.glob("kernelgate/projects/*/gate/run.json"))) == 1


def test_reports_in_the_work_tree_are_no_part_of_the_change(tmp_path):
    project = started(tmp_path)
    project.change({"README.md": "Words"})
    for _ in range(2):
        assert all(
            it["not_affected"] for it in project.kernelgate("gate", "--base", "main", out=project.root).run["results"]
        )


def test_a_constant_is_followed_between_two_installed_packages(tmp_path):
    files = {
        "src/common/__init__.py": "FACTOR = 2",
        f"src/{DOUBLE}": kernel_source("x * FACTOR", before="from common import FACTOR"),
    }
    project = started(tmp_path, IN_SRC | files)
    project.change({"src/common/__init__.py": "FACTOR = 3"})
    shutil.copytree(project.root / "src", tmp_path / "site-packages")
    on_the_path(project, tmp_path / "site-packages")
    project.gate().assert_outcome(1, fault=FaultKind.WRONG_VALUES)
