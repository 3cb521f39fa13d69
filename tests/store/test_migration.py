"""Reading a run whose facts an earlier format kept only in sentences."""

import json

import msgspec

from benchmarks import seeded_history
from kernelgate.records.faults import FaultKind
from kernelgate.store.runs import read_run


def test_the_sentences_of_format_1_become_fields_and_an_unknown_kind_loads(tmp_path):
    run = msgspec.to_builtins(seeded_history.run(0, [seeded_history.checked("double", 1, "failed")]))

    def load(number, kind):
        finding = {"check": "accuracy", "verdict": "failed", "kind": kind, "message": "the kernel raised KeyError: 'n'"}
        causes = ["rows: 1 µs → 2 µs, num_warps 4 → 8, spills 0 → 6", "Memcpy DtoD: new (launched 1×, 2 µs)"]
        result = run["results"][0] | {"findings": [finding], "causes": causes}
        (tmp_path / "run.json").write_text(json.dumps(run | {"format": number, "results": [result]}))
        return read_run(tmp_path / "run.json").results[0]

    result = load(1, "wrong values in 3 of 40 rows")
    assert (result.findings[0].kind, result.findings[0].qualifier) == (FaultKind.WRONG_VALUES, "in 3 of 40 rows")
    assert [(each.kind, each.kernel, each.constants, each.fields) for each in result.differences] == [
        ("kernel_changed", "rows", ["num_warps"], ["spills"]),
        ("kernel_added", "Memcpy DtoD", [], []),
    ]
    assert load(1, "exception").findings[0].exception == "KeyError"
    assert load(2, "a kind from the future").findings[0].kind is FaultKind.UNKNOWN
