"""What other people's kernels do, through the real command. The corpus has the faults; these are the edges."""

import tomllib

import pytest
from support.projects import SampleProject, sample_entry


def awkward(name, kernel=None, **options):
    return sample_entry(name, kernel or name, module="awkward", correctness="grid.n = 100", **options)


def adding(name, kernel="adds_dense", more=""):
    return awkward(name, kernel, reference="add", inputs="two_vectors", more=more)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    plain = ["gluon_kernel", "descriptor_atomic", "trips_the_interpreter", "sums_a_missing_axis", "moves_to_cuda"]
    plain += ["checks_its_device", "chooses_by_device", "hides_its_result", "crashes_when_strided", "refuses"]
    entries = [awkward(name) for name in plain]
    entries += [
        awkward("labelled", "labels_its_result", reference="labels_its_result"),
        awkward("hidden_in_both", "hides_its_result", reference="hides_its_result"),
        awkward("reference_aborts", "double", reference="aborts_on_large_values"),
        awkward("wrong_on_what_is_left", "wrong_when_large", reference="aborts_on_large_values"),
        awkward("reference_skips_some", "double", reference="skips_small_values"),
        awkward("reference_skips", "double", reference="needs_a_package"),
        awkward("maker_skips", "double", inputs="skipping_inputs"),
        awkward("new_triton", "double", more='requires.triton = ">=99"'),
        awkward("any_triton", "double", more='requires.triton = ">=3"'),
        adding("no_contract"),
        adding("half_a_contract", more='contiguous = "x"'),
        adding("contract", more='contiguous = ["x", "y"]'),
        adding("whole_contract", more="contiguous = true"),
        adding("gradient_is_not_covered", "adds_dense_backward_too", "contiguous = true"),
    ]
    return SampleProject(tmp_path_factory.mktemp("libraries"), "".join(entries))


@pytest.fixture(scope="module")
def finished(project):
    return project.kernelgate("correctness", "--workers", "2")


@pytest.mark.parametrize(
    ("op", "verdict", "words"),
    [
        ("gluon_kernel", "skipped", "_in_gluon, which is written in Gluon"),
        ("descriptor_atomic", "skipped", "lacks the operation descriptor_reduce"),
        ("trips_the_interpreter", "skipped", "Triton's interpreter cannot run _odd"),
        ("sums_a_missing_axis", "failed", "the kernel raised"),
        ("moves_to_cuda", "passed", ""),
        ("checks_its_device", "passed", ""),
        ("chooses_by_device", "passed", ""),
        ("hides_its_result", "error", "cannot look into output[1], which is a generator"),
        ("hidden_in_both", "error", "cannot look into output[1], which is a generator"),
        ("labelled", "passed", ""),
        ("reference_aborts", "passed", ""),
        ("wrong_on_what_is_left", "failed", "with x times 16,"),
        ("reference_skips_some", "passed", ""),
        ("reference_skips", "skipped", "the reference skipped it: could not import 'not_installed'"),
        ("maker_skips", "skipped", "the input maker skipped it: no data here"),
        ("new_triton", "skipped", "requires Triton >=99; this is Triton 3."),
        ("any_triton", "passed", ""),
        ("refuses", "passed", "it refuses other layouts of x, by raising KeyError"),
        ("no_contract", "failed", "with x strided (strides (2,))"),
        ("half_a_contract", "failed", "with y strided"),
        ("contract", "passed", ""),
        ("whole_contract", "passed", ""),
        ("gradient_is_not_covered", "failed", "with the gradient of output strided"),
        ("crashes_when_strided", "failed", "with x strided (strides (2,)), the kernel crashed"),
    ],
)
def test_verdict_and_reason(finished, op, verdict, words):
    assert finished.result(op)["verdict"] == verdict
    assert words in finished.result(op)["message"]


def test_a_variation_that_the_reference_refuses_leaves_the_others_checked(finished):
    for op in ("reference_aborts", "reference_skips_some"):
        assert {"check": "values", "verdict": "passed"} in finished.result(op)["findings"]


@pytest.mark.parametrize(
    ("op", "pasted"),
    [
        ("no_contract", [["x", "y"]]),
        ("half_a_contract", [["x", "y"]]),
        ("crashes_when_strided", [["x"]]),
        ("gradient_is_not_covered", []),
    ],
)
def test_a_layout_failure_prints_the_line_to_paste(finished, op, pasted):
    lines = [line for line in finished.result(op)["message"].splitlines() if line.lstrip().startswith("contiguous")]
    assert [tomllib.loads(line)["contiguous"] for line in lines] == pasted


@pytest.mark.parametrize(("name", "words"), [("z", "no argument 'z'"), ("grad_output", "callers cannot choose")])
def test_a_contract_must_name_an_argument(tmp_path, name, words):
    finished = SampleProject(tmp_path, adding("a", more=f'contiguous = ["{name}"]')).kernelgate(
        "correctness", "--workers=0"
    )
    assert finished.code == 2
    assert "ops.a.contiguous" in finished.stderr
    assert words in finished.stderr


@pytest.mark.parametrize("workers", ["0", "1"])
def test_the_time_limit_is_for_one_call(tmp_path, workers):
    project = SampleProject(tmp_path, awkward("takes_a_second"))
    checks = ["--check", "repeatability", "--check", "state"]
    result = project.kernelgate("correctness", "--workers", workers, "--timeout", "3", *checks).result("takes_a_second")
    assert (result["verdict"], result["seconds"] > 5) == ("passed", True)


@pytest.mark.parametrize(("check", "launches"), [("accuracy", 2), ("autotune", 2 + 3)])
def test_the_interpreter_tries_one_config_and_checks_those_that_it_can_tell_apart(tmp_path, check, launches):
    finished = SampleProject(tmp_path, awkward("tuned")).kernelgate("correctness", "--workers", "0", "--check", check)
    assert (finished.code, len((tmp_path / "launches").read_text())) == (0, launches)


def test_a_library_that_asks_about_cuda_on_import_gets_compiled_costs(tmp_path):
    project = SampleProject(tmp_path, sample_entry("a", "sound", perf='grid.n = 100\nmodes = "forward"'))
    asking = "assert torch.cuda.is_available()\nHOPPER = torch.cuda.get_device_capability()[0] == 9\ndef inputs("
    project.edit("doubling.py", "def inputs(", asking)
    result = project.kernelgate("perf", "--workers", "0", KERNELGATE_TARGET="sm_90").result("a")
    assert result["measurement"]["kernels"][0]["registers"] > 0
