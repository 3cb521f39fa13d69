"""Gates on projects laid out as real ones are: installed, generated, compiled, and checked out as CI does."""

import os
import shutil
import sys

import pytest
from projects import Project, environment, operator
from scenarios import MANIFEST, PLAIN, START, Scenario, entry, kernel

DOUBLE = "mine/double.py"
SLOW, HARMLESS = kernel(cost="cost(200)"), kernel("x * 2")
IN_SRC = dict.fromkeys(START) | {f"src/{name}": text for name, text in START.items() if name != MANIFEST}
IN_SRC[MANIFEST] = entry()
BUILD = "cc -shared -fPIC csrc/a.c -o mine/a.so"
COMPILED = {
    ".gitignore": "*.so",
    "csrc/a.c": "int microseconds(void) { return 100; }",
    DOUBLE: kernel(cost="cost(lib.microseconds())", before="import ctypes\nlib = ctypes.CDLL(__file__[:-9] + 'a.so')"),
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
    scenario = Scenario(tmp_path / "project", files)
    scenario.shell(then)
    scenario.commit()
    return scenario


def on_the_path(scenario, folder):
    scenario.variables["PYTHONPATH"] = os.pathsep.join([str(folder), environment()["PYTHONPATH"]])


def install(scenario, package="src/mine"):
    site = scenario.root.with_name("site-packages")
    shutil.copytree(scenario.root / package, site / "mine", dirs_exist_ok=True)
    on_the_path(scenario, site)


def speed(finished):
    assert (finished.out / "run.json").exists(), finished
    result = finished.result("double", "perf")
    return finished.code, result["verdict"], result.get("reason")


@pytest.mark.parametrize("how", ["copy", "path", "finder", "links"])
def test_each_side_runs_its_own_code_however_the_project_is_installed(tmp_path, how):
    scenario = started(tmp_path, IN_SRC | ({MANIFEST: entry(kernel="hook:double")} if how == "finder" else {}))
    scenario.change({f"src/{DOUBLE}": SLOW})
    if how == "finder":
        (tmp_path / "hook.py").write_text(EDITABLE_FINDER.format(init=str(scenario.root / "src/mine/__init__.py")))
        on_the_path(scenario, tmp_path)
    elif how == "links":  # a strict editable install
        scenario.shell("mkdir links && echo '*' > links/.gitignore && ln -s ../src/mine links")
        on_the_path(scenario, scenario.root / "links")
    elif how == "copy":
        install(scenario)
    else:
        on_the_path(scenario, scenario.root / "src")
    assert speed(scenario.gate()) == (1, "regressed", None)


def test_a_copy_that_was_installed_before_the_change_is_no_pass(tmp_path):
    scenario = started(tmp_path, IN_SRC)
    install(scenario)
    scenario.change({f"src/{DOUBLE}": SLOW})
    finished = scenario.gate()
    assert (finished.code, {each["reason"] for each in finished.run["results"]}) == (3, {"wrong_code"})
    assert "install or build the project again" in finished.stdout


def test_the_base_borrows_a_version_file(tmp_path):
    files = {".gitignore": "_version.py", "mine/_version.py": "V = 1", "mine/__init__.py": "from ._version import V"}
    scenario = started(tmp_path, files)
    scenario.change({DOUBLE: HARMLESS})
    assert speed(scenario.gate()) == (0, "unchanged", None)


def test_a_script_that_generates_a_module_selects_its_users(tmp_path):
    script = "open('mine/made.py', 'w').write('FACTOR = {}')"
    files = {".gitignore": "made.py", "gen.py": script.format(2)}
    scenario = started(tmp_path, files | {DOUBLE: kernel("x * FACTOR", before="from .made import FACTOR")})
    scenario.change({"gen.py": script.format(3)})
    scenario.shell(f"{sys.executable} gen.py")
    finished = scenario.gate()
    assert (finished.code, "gen.py may generate or serve" in finished.stdout) == (1, True)


def test_a_base_that_silently_goes_without_a_generated_file_is_not_compared(tmp_path):
    falls_back = "try:\n    from .made import US\nexcept ImportError:\n    US = 900"
    files = {".gitignore": "made.py", "mine/made.py": "US = 100", DOUBLE: kernel(cost="cost(US)", before=falls_back)}
    scenario = started(tmp_path, files)
    scenario.edit(DOUBLE, "cost(US)", "cost(2 * US)")
    assert speed(scenario.gate()) == (3, "undecided", "base_unusable")


def test_the_base_is_built_once_for_a_commit_and_knows_its_tags(tmp_path):
    command = f"{BUILD} && git describe --tags >> {tmp_path / 'builds'}"
    scenario = started(tmp_path, COMPILED | {MANIFEST: f'build = "{command}"\n{entry()}'})
    scenario.git("tag", "v1")
    for microseconds, expected in (("200", (1, "regressed", None)), ("50 + 50", (0, "unchanged", None))):
        scenario.change({"csrc/a.c": COMPILED["csrc/a.c"].replace("100", microseconds)})
        scenario.shell(BUILD)
        assert speed(scenario.gate()) == expected
    assert (tmp_path / "builds").read_text() == "v1\n"


def test_a_build_that_fails_has_its_log_in_the_report(tmp_path):
    scenario = started(tmp_path, COMPILED | {MANIFEST: f'build = "echo no $((6 * 7)) here; false"\n{entry()}'}, BUILD)
    finished = scenario.gate()
    assert speed(finished) == (3, "undecided", "base_unusable")
    assert all("no 42 here" in (finished.out / name).read_text() for name in ("summary.md", "report.html"))


@pytest.mark.parametrize(("microseconds", "code", "verdict"), [("200", 1, "regressed"), ("0x64", 0, "unchanged")])
def test_without_a_build_the_stored_baseline_decides(tmp_path, microseconds, code, verdict):
    scenario = started(tmp_path, COMPILED, BUILD)
    scenario.run("perf", "--accept")
    scenario.commit()
    scenario.edit("csrc/a.c", "100", microseconds)
    scenario.shell(BUILD)
    finished = scenario.gate()
    assert speed(finished) == (code, verdict, "stored_baseline")
    assert code or "compared with the stored baseline" in finished.run["reasons"][0]


def test_a_work_tree_that_was_not_built_again_is_no_pass(tmp_path):
    scenario = started(tmp_path, COMPILED | {MANIFEST: f'build = "{BUILD}"\n{entry()}'}, BUILD)
    scenario.edit("csrc/a.c", "100", "200")
    assert {each["reason"] for each in scenario.gate().run["results"]} == {"stale_build"}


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
    DOUBLE: kernel("x * FACTOR", before="from .made import FACTOR\nfrom . import sizes"),
    MANIFEST: f'build = "python -B gen.py"\n{entry()}',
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
    scenario = started(tmp_path, GENERATED, GENERATE)
    scenario.edit(*edit)
    finished = scenario.gate()
    assert reasons(finished) == (3, {"stale_build"})
    assert f"mine/made.py is not what `build` makes now that the change edits {edit[0]}" in finished.stdout


def test_a_stale_module_is_found_although_a_cache_gave_it_a_new_time(tmp_path):
    scenario = started(tmp_path, GENERATED, GENERATE)
    scenario.edit("gen.py", "* 2", "* 3")
    scenario.shell("touch mine/made.py")
    assert reasons(scenario.gate()) == (3, {"stale_build"})


def test_stale_data_that_a_call_reads_is_no_pass(tmp_path):
    files = {
        ".gitignore": "made.txt",
        "factor.in": "2",
        DOUBLE: kernel("x * int(open('made.txt').read())"),
        MANIFEST: f'build = "cp factor.in made.txt"\n{entry()}',
    }
    scenario = started(tmp_path, files, "cp factor.in made.txt")
    scenario.change({"factor.in": "3"})
    assert reasons(scenario.gate()) == (3, {"stale_build"})


def test_an_edit_of_a_generator_passes_if_it_leaves_the_module_as_it_is(tmp_path):
    scenario = started(tmp_path, GENERATED, GENERATE)
    scenario.edit("gen.py", "ONE * 2", "ONE + ONE")
    scenario.shell(GENERATE)
    assert speed(scenario.gate()) == (0, "unchanged", None)


def test_a_library_that_records_its_folder_is_not_stale_after_an_edit_that_is_no_part_of_it(tmp_path):
    build = f"{BUILD} -g"
    scenario = started(tmp_path, COMPILED | {MANIFEST: f'build = "{build}"\n{entry()}'}, build)
    scenario.change({"csrc/unused.h": "int unused;"})
    assert speed(scenario.gate()) == (0, "unchanged", None)


def test_without_a_build_command_the_times_of_files_decide(tmp_path):
    scenario = started(tmp_path, GENERATED | {MANIFEST: entry(perf="")}, GENERATE)
    scenario.edit("gen.py", "ONE * 2", "ONE + ONE")
    finished = scenario.gate()
    assert reasons(finished) == (3, {"stale_build"})
    assert "mine/made.py is older than gen.py" in finished.stdout
    scenario.shell("touch mine/made.py")
    assert reasons(scenario.gate()) == (0, {None})


WITH_A_HELPER = {
    MANIFEST: None,
    "mine/plain.py": f"{PLAIN}def factor(): return 2\ndef microseconds(): return 100\n",
    DOUBLE: kernel("x * plain.factor()", cost="cost(plain.microseconds())", before="from . import plain"),
}


@pytest.mark.parametrize(("old", "new", "verdict"), [("return 2", "return 3", "failed"), ("100", "200", "regressed")])
def test_a_base_without_a_manifest_runs_its_own_helpers(tmp_path, old, new, verdict):
    scenario = started(tmp_path, WITH_A_HELPER)
    scenario.change({MANIFEST: entry()})
    scenario.edit("mine/plain.py", old, new)
    finished = scenario.gate()
    assert finished.code == 1
    assert (verdict, None) in {(result["verdict"], result.get("reason")) for result in finished.run["results"]}


def test_a_base_without_a_manifest_gets_the_makers_that_the_change_adds_to_an_old_file(tmp_path):
    scenario = started(tmp_path, WITH_A_HELPER)
    scenario.edit("mine/plain.py", "def inputs", "def make")
    manifest = entry().replace("mine.plain:inputs", "suites.makers:make")
    scenario.change({MANIFEST: manifest, "suites/makers.py": "from mine.plain import make"})
    assert speed(scenario.gate()) == (0, "unchanged", None)


def test_a_base_whose_kernel_picks_up_a_lent_file_excuses_nothing(tmp_path):
    optional = "try:\n    from .tuned import FACTOR\nexcept ImportError:\n    FACTOR = 2"
    scenario = started(tmp_path, {MANIFEST: None, DOUBLE: kernel("x * FACTOR", before=optional)})
    scenario.change({MANIFEST: entry(), "mine/tuned.py": "FACTOR = 3"})
    finished = scenario.gate()
    assert finished.code == 1
    assert finished.result("double", "correctness").get("reason") != "fails_at_base"


def test_bisecting_runs_each_commits_own_helpers(tmp_path):
    scenario = started(tmp_path, WITH_A_HELPER | {MANIFEST: entry()})
    good = scenario.git("rev-parse", "HEAD")
    scenario.edit("mine/plain.py", "return 2", "return 3")
    scenario.commit()
    culprit = scenario.git("rev-parse", "HEAD")
    scenario.change({"README.md": "Words"})
    scenario.commit()
    finished = scenario.run("bisect", "--good", good, "--case", "double/n:100")
    assert f"First bad commit: {culprit}" in finished.stdout


@pytest.mark.parametrize("place", [{"before": "{}"}, {"cost": "{}; cost()"}], ids=["on import", "when it is called"])
def test_one_installed_library_on_both_sides_is_no_pass(tmp_path, place):
    library = tmp_path / "a.so"
    loads = {key: text.format(f"import ctypes; ctypes.CDLL({str(library)!r})") for key, text in place.items()}
    scenario = started(tmp_path, COMPILED | {DOUBLE: kernel(**loads)})
    scenario.edit("csrc/a.c", "100", "200")
    scenario.shell(f"cc -shared -fPIC csrc/a.c -o {library}")
    assert speed(scenario.gate()) == (3, "undecided", "wrong_code")


def test_a_link_is_followed_to_the_file_that_changed(tmp_path):
    files = {"shared/us.py": "US = 100", DOUBLE: kernel(cost="cost(US)", before="from .linked import US")}
    scenario = started(tmp_path, files, "ln -s ../shared/us.py mine/linked.py")
    scenario.change({"shared/us.py": "US = 200"})
    assert speed(scenario.gate()) == (1, "regressed", None)


def clone(scenario, *options):
    other = Scenario.__new__(Scenario)
    vars(other).update(vars(scenario), root=scenario.root.with_name("clone"))
    scenario.git("-c", "protocol.file.allow=always", "clone", "-q", *options, scenario.root.as_uri(), str(other.root))
    other.git("branch", "-q", "main", "origin/main")
    return other


def on_a_branch(scenario, files):
    scenario.git("checkout", "-q", "-b", "change")
    scenario.change(files)
    scenario.commit()


def test_a_shallow_submodule_is_fetched_at_the_bases_commit(tmp_path):
    library = Scenario(tmp_path / "inner/library", {"us.py": "US = 100"})
    library.commit()
    scenario = started(tmp_path, {DOUBLE: kernel(cost="cost(US)", before="from vendor.us import US")})
    scenario.git("-c", "protocol.file.allow=always", "submodule", "-q", "add", library.root.as_uri(), "vendor")
    scenario.commit()
    library.change({"us.py": "US = 200"})
    library.commit()
    scenario.git("-C", "vendor", "-c", "protocol.file.allow=always", "pull", "-q")
    on_a_branch(scenario, {})
    assert speed(clone(scenario, "--recurse-submodules", "--shallow-submodules").gate()) == (1, "regressed", None)


def test_a_partial_and_sparse_clone(tmp_path):
    scenario = started(tmp_path)
    scenario.git("config", "uploadpack.allowFilter", "true")
    on_a_branch(scenario, {DOUBLE: SLOW})
    partial = clone(scenario, "--filter=blob:none")
    partial.git("sparse-checkout", "set", "mine", "suites")
    assert speed(partial.gate()) == (1, "regressed", None)


@pytest.mark.skipif(not shutil.which("git-lfs"), reason="needs Git LFS")
@pytest.mark.parametrize("changed", [{"us.bin": "200"}, {DOUBLE: kernel(cost="cost(200)")}])
def test_large_files_are_filled_in(tmp_path, changed):
    files = {"us.bin": "100", DOUBLE: kernel(cost="cost(int(open('us.bin').read()))")}
    scenario = started(tmp_path, files, "git init -q -b main && git lfs install --local && git lfs track '*.bin'")
    on_a_branch(scenario, changed)
    if DOUBLE in changed:  # as in CI, which fetches only the objects of the commit that it checks out
        shutil.rmtree(scenario.root / ".git/lfs/objects")
    assert speed(scenario.gate()) == (1, "regressed", None)


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give files away")
def test_a_checkout_that_another_user_owns(tmp_path):
    scenario = started(tmp_path)
    scenario.change({DOUBLE: SLOW})
    scenario.shell("chown -R 4321 .")
    assert speed(scenario.gate()) == (1, "regressed", None)


def test_a_read_only_checkout_keeps_its_state_in_the_users_cache(tmp_path):
    project = Project(tmp_path / "project", operator("sound", "sound", correctness="grid.n = 8"))
    project.commit()
    read_only = 'mount --bind . . && mount -o remount,ro,bind "$PWD" && cd "$PWD" && exec "$@"'
    prefix = ["unshare", "-rm", "sh", "-c", read_only, "sh"]
    done = project.plain(
        "gate", "--base", "main", "--device", "cpu", "--workers", "0", prefix=prefix, XDG_CACHE_HOME=str(tmp_path)
    )
    if "unshare:" in done.stderr or "mount:" in done.stderr:
        pytest.skip("needs a mount namespace")
    assert done.returncode == 0, done
    assert len(list(tmp_path.glob("kernelgate/projects/*/gate/run.json"))) == 1


def test_reports_in_the_work_tree_are_no_part_of_the_change(tmp_path):
    scenario = started(tmp_path)
    scenario.change({"README.md": "Words"})
    for _ in range(2):
        assert all(
            it["not_affected"] for it in scenario.run("gate", "--base", "main", out=scenario.root).run["results"]
        )


def test_a_constant_is_followed_between_two_installed_packages(tmp_path):
    files = {
        "src/common/__init__.py": "FACTOR = 2",
        f"src/{DOUBLE}": kernel("x * FACTOR", before="from common import FACTOR"),
    }
    scenario = started(tmp_path, IN_SRC | files)
    scenario.change({"src/common/__init__.py": "FACTOR = 3"})
    shutil.copytree(scenario.root / "src", tmp_path / "site-packages")
    on_the_path(scenario, tmp_path / "site-packages")
    assert scenario.gate().code == 1
