import csv
import datetime
import io
import json
import re
import subprocess
import sys
import unicodedata

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support.commands import environment, run_kernelgate
from support.paths import SAMPLES

from benchmarks import seeded_history
from kernelgate.store.foreign import liger_csv, perf_report_csv
from kernelgate.store.foreign.spreadsheet import BadContent, decode, read_rows, write_rows
from kernelgate.store.runs import write_run

LIGER = (SAMPLES / "liger.csv").read_text()


def points(data, order=None):
    return list(liger_csv.read(decode(data if isinstance(data, bytes) else data.encode()), order))


def european(text):
    rows = [
        [cell.replace(".", ",") if re.fullmatch(r"\d+\.\d+", cell) else cell for cell in row]
        for row in csv.reader(io.StringIO(text))
    ]
    out = io.StringIO()
    csv.writer(out, delimiter=";").writerows(rows)
    return out.getvalue()


def with_dates(replacement):
    return re.sub(r"(\d{4})-(\d\d)-(\d\d) ", replacement, LIGER)


def test_units_percentiles_and_ids():
    first, second, third = points(LIGER)
    assert first.id == "rms_norm/H:1024/M:2048/dtype:bfloat16/provider:liger/forward"
    assert (first.value.p20, first.value.p50, first.value.p80) == (13.1, 13.5, 14.2)
    assert "mode:no-grad-forward" in second.id
    assert (third.metric, third.value.p50, third.run_info.stamp) == (
        "peak_bytes",
        1280.5 * 2**20,
        "2024-09-14T08:02:07Z",
    )


@pytest.mark.parametrize(
    "saved",
    [
        LIGER.replace("\n", "\r\n").encode("utf-8-sig"),
        LIGER.encode("utf-16"),
        european(LIGER),
        "sep=;\n" + european(LIGER).replace("1280,5", "1.280,5"),
        LIGER.replace("1280.5", '"1,280.5"'),
        "Benchmarks, September\n\n" + LIGER.replace("kernel_name", "Kernel Name").replace("\n", "\n,,,\n\n"),
        with_dates(r"\3.\2.\1 "),
        with_dates(r"\2/\3/\1 "),
        with_dates(r"\3/\2/\1 "),
        with_dates(r"\1/\2/\3 "),
        with_dates(r"\3 Sep \1 "),
        with_dates(r"\1-\2-\3T"),
    ],
)
def test_a_file_as_a_spreadsheet_saves_it(saved):
    assert points(saved) == points(LIGER)


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        (with_dates(r"\2/03/\1 "), "say which with --dates"),
        (LIGER.replace("0.0135", "fast"), "line 2: y_value_50: expected a number"),
        (LIGER.replace("1.25,", "nan,"), "line 3: y_value_50"),
        (LIGER.replace("0.0135", '"0,0135"'), "decimal point and others a decimal comma"),
        (LIGER.replace("2024-09-03 15:31:39", "15:31"), "line 2: timestamp"),
        (LIGER.replace(",MB,", ",GB,"), "line 4: expected speed in ms or memory in MB"),
        (LIGER.replace("gpu_name", "card"), "no header has the columns gpu_name"),
        (LIGER[:-40], "line 4: expected 15 cells"),
    ],
)
def test_what_is_unclear_or_wrong_is_named(saved, words):
    with pytest.raises(BadContent, match=words):
        points(saved)


@given(st.integers(0, len(LIGER)), st.integers(0, 9), st.text(max_size=5))
def test_any_damage_gives_points_or_a_message(at, cut, inserted):
    try:
        assert len(points(LIGER[:at] + inserted + LIGER[at + cut :])) <= 3
    except BadContent as error:
        assert str(error)


@given(st.text("=+-@' a,\"\n", min_size=1).filter(lambda text: text == text.strip() and text != "a"))
def test_a_cell_is_never_a_formula_and_comes_back_as_it_was(text):
    written = write_rows(["a"], [[text]])
    assert list(csv.reader(io.StringIO(written)))[1][0][0] not in "=+-@"
    assert read_rows(written, ["a"])[0][1] == {"a": text}


def test_importing_twice_adds_nothing_and_export_gives_the_figures_back(tmp_path):
    store, part, broken = ["--store", tmp_path / "store"], tmp_path / "part.csv", tmp_path / "broken.csv"
    part.write_text("".join(LIGER.splitlines(keepends=True)[:2]))
    broken.write_text(LIGER.replace("1.25", "x"))
    assert run_kernelgate("import", part, broken, *store).returncode == 2
    assert not (tmp_path / "store").exists()
    added = [
        run_kernelgate("import", file, *store).stdout.split()[1]
        for file in (part, SAMPLES / "liger.csv", SAMPLES / "liger.csv")
    ]
    assert added == ["1", "2", "0"]
    assert points(run_kernelgate("export", "--format", "liger", *store).stdout) == points(LIGER)
    assert run_kernelgate("dashboard", *store).returncode == 0

    write_run(tmp_path / "run.json", seeded_history.run(0, [seeded_history.timed("=cmd()", 8, 5)], subject="@SUM(A1)"))
    refused = run_kernelgate("compare", next((tmp_path / "store").iterdir()), tmp_path / "run.json")
    assert "by liger-csv" in refused.stderr
    row = next(csv.DictReader(io.StringIO(run_kernelgate("export", tmp_path / "run.json").stdout)))
    assert (row["op"], row["subject"], row["metric"], row["p50"]) == ("'=cmd()", "'@SUM(A1)", "device_us", "5.0")


def test_ligers_rows_without_a_result_are_counted_and_passed_over(tmp_path):
    (tmp_path / "it.csv").write_text(LIGER.replace("1.25,1.125,1.5", "nan,nan,nan"))
    said = run_kernelgate("import", tmp_path / "it.csv", "--store", tmp_path / "store").stdout
    assert said == "Added 2 figures; 0 were there already.\nPassed over 1 point without a result.\n"


PLOT = """\
M,causal,Triton [fp16] (Time (ms)),Torch (jit) (Time (ms))
256.000000,True,0.012500,0.025000
4096.000000,False,1.500000,
"""


def plotted(text, unit=None, sizes=(), names=None):
    given = perf_report_csv.UserMetadata("H100", datetime.datetime(2026, 3, 31), unit, sizes)
    points = perf_report_csv.read(text, names or perf_report_csv.PlotNames("mm"), given, [])
    return [point and (point.id, point.metric, point.value.p50) for point in points]


@pytest.mark.parametrize(
    ("saved", "unit"),
    [
        (PLOT, None),
        (PLOT.replace(" (Time (ms))", ""), "ms"),
        (PLOT.replace("(Time (ms))", "()"), "ms"),
        (PLOT.replace(".000000", "").replace("True", "TRUE").replace(",\n", ",nan\n"), None),
        ("sep=;\r\nMatrix products;;;\r\n\r\n" + european(PLOT), None),
        (PLOT.replace(",", "\t"), "s"),
        (PLOT.replace("\n", ",,\n"), None),
    ],
)
def test_a_plot_of_perf_report(saved, unit):
    [first, second, third, fourth] = plotted(saved, unit)
    assert [first[1:], second[1:], third[1:], fourth] == [("wall_us", 12.5), ("wall_us", 1500), ("wall_us", 25), None]
    assert plotted(saved, unit) == plotted(PLOT)
    assert first[0].startswith("mm/M:256/causal:")


SWEEP = """\
M,layout,dropout,dtype,Triton (ms),Café (ms)
256.000000,nt,0.100000,torch.float16,0.012512,0.025000
512.000000,nt,0.100000,torch.float16,1.500000,2.000000
"""
# As the first release imported it.
SWEEP_IDS = [
    f"mm/M:{size}/dropout:0.1/dtype:float16/layout:nt/provider:{provider}"
    for provider in ("Triton", "Caf+93444764")
    for size in (256, 512)
]


def rearranged(text, arrange):
    """Return a CSV text in which `arrange` has changed each row. It is given the cells and the row's number from 0."""
    return "".join(",".join(arrange(line.split(","), row)) + "\n" for row, line in enumerate(text.splitlines()))


def with_column(text, position, *cells):
    """Return a CSV text with a further column, whose heading and values are `cells`."""
    return rearranged(text, lambda row, number: [*row[:position], cells[number], *row[position:]])


def test_a_clean_plot_keeps_the_ids_that_it_has_always_had():
    assert [case for case, _, _ in plotted(SWEEP)] == SWEEP_IDS
    assert (
        plotted("buffer (MB),n,N,x² (µs)\n1,2,3,2.5\n")[0][0] == "mm/N:3/buffer-MB+76d93d65:1/n:2/provider:x+4a4ad9d5"
    )


@pytest.mark.parametrize(
    "saved",
    [
        rearranged(SWEEP, lambda row, _: row[::-1]),
        rearranged(SWEEP, lambda row, _: [*row[4:], *row[:4]]),
        rearranged(SWEEP, lambda row, _: [*row[1:], row[0]]),
        with_column(SWEEP, 6, "Status", "checked", "checked"),
        with_column(SWEEP, 6, "Diff", "0.012488", "-0.500000"),
        with_column(SWEEP, 5, "Ticket", "", "17"),
        with_column(SWEEP, 0, "Notes", "first try", ""),
        with_column(SWEEP, 0, "", "0", "1"),
        unicodedata.normalize("NFD", SWEEP),
        re.sub(r"[^,\n é]", lambda match: chr(ord(match[0]) + 0xFEE0), SWEEP),
    ],
    ids=[
        *("reversed", "results first", "one size last", "text", "difference", "gaps", "notes first", "row numbers"),
        *("decomposed", "full-width"),
    ],
)
def test_moved_and_added_columns_and_other_forms_of_a_letter_give_the_same_cases(saved):
    assert sorted(plotted(saved)) == sorted(plotted(SWEEP))


def test_without_units_in_the_headings_a_doubtful_column_is_asked_about():
    clean = "M,N,Triton,Torch\n256,64,0.012512,0.025000\n512,64,1.500000,2.250000\n"
    expected = sorted(plotted(clean, "ms"))
    assert sorted(plotted(rearranged(clean, lambda row, _: row[::-1]), "ms")) == expected
    assert sorted(plotted(with_column(clean, 4, "Status", "ok", "ok"), "ms")) == expected

    mixed = rearranged(clean, lambda row, _: [row[0], row[2], row[1], row[3]])
    with pytest.raises(BadContent, match="'N' may hold sizes or results; name the sizes with --sizes"):
        plotted(mixed, "ms")
    assert sorted(plotted(mixed, "ms", sizes=["m", "N"])) == expected
    assert sorted(plotted(mixed, "ms", names=perf_report_csv.PlotNames("mm", {"M", "N"}))) == expected


def test_a_plot_in_another_letter_case_or_with_more_numbers_joins_its_stored_cases(tmp_path):
    def import_plot(text):
        (tmp_path / "mm.csv").write_text(text)
        options = ["--store", tmp_path / "store", "--gpu", "H100", "--date", "2026-03-31"]
        return run_kernelgate("import", tmp_path / "mm.csv", *options).stdout

    assert import_plot(SWEEP) == "Added 4 figures; 0 were there already.\n"
    header, _, rows = SWEEP.partition("\n")
    assert import_plot(with_column(f"{header.swapcase()}\n{rows}", 6, "Runs", "100", "100")) == (
        "Added 0 figures; 4 were there already.\n"
        "mm: the sizes are m, LAYOUT, DROPOUT, DTYPE; ignored: Runs. --sizes names others.\n"
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("name", ["a", "4×4", "naïve", "Müller®", "€×€", "® x®_b"])
def test_a_short_plot_keeps_its_letters_in_any_usual_encoding(name, encoding):
    text = f"N,{name} (µs)\n1,2.5\n"
    assert decode(text.encode(encoding)) == text


@given(st.binary(max_size=8))
@example(b"a")
@example(b"\xef\xbb\xbf")
def test_any_bytes_give_text_or_a_message(data):
    try:
        assert isinstance(decode(data), str)
    except BadContent as error:
        assert str(error)


def test_a_file_that_is_not_text_is_named():
    with pytest.raises(BadContent, match="save it as UTF-8"):
        decode(bytes(range(255)))


def test_a_rate_is_kept_as_the_time_that_its_unit_of_work_takes():
    assert plotted("N,Triton (GB/s)\n128,2000\n") == [("mm/N:128/per:GB/provider:Triton", "wall_us", 500)]


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        (PLOT.replace("Time (ms)", "tokens/s"), "names no known unit; give --unit"),
        (PLOT.replace("1.500000", "fast"), "line 3: Triton .* expected a number"),
        (PLOT.replace("False", ""), "line 3: causal is empty"),
        (PLOT.replace("4096.000000", "#DIV/0!"), "line 3: M is '#DIV/0!', which is no size"),
        (PLOT.replace("4096.000000", "NaN"), "line 3: M is 'NaN', which is no size"),
        (PLOT[:-8], "line 3: expected 4 cells"),
        (PLOT.replace("causal", "M"), "the column M is there twice"),
        (PLOT.partition("\n")[2], "a name above each"),
        ("some notes\n", "a name above each"),
    ],
)
def test_what_is_wrong_with_a_plot_is_named(saved, words):
    with pytest.raises(BadContent, match=words):
        plotted(saved)


@given(st.integers(0, len(PLOT)), st.integers(0, 9), st.text(max_size=5))
def test_any_damage_to_a_plot_gives_points_or_a_message(at, cut, inserted):
    try:
        assert all(it is None or it[2] >= 0 for it in plotted(PLOT[:at] + inserted + PLOT[at + cut :]))
    except BadContent as error:
        assert str(error)


def test_a_plot_needs_its_gpu_and_its_date(tmp_path):
    (tmp_path / "mm.csv").write_text(PLOT)
    command = ["import", tmp_path / "mm.csv", "--store", tmp_path / "store", "--gpu", "H100"]
    assert "give them with --gpu and --date" in run_kernelgate(*command).stderr
    assert "--date: expected a date" in run_kernelgate(*command, "--date", "lately").stderr
    assert run_kernelgate(*command, "--date", "2026-03-31").stdout.startswith("Added 3 figures")
    [run] = [json.loads(path.read_text()) for path in (tmp_path / "store").iterdir()]
    assert (run["started"], run["environment"]["hardware"]) == ("2026-03-31T00:00:00Z", "H100")


def test_importing_what_pytest_benchmark_writes(tmp_path):
    (tmp_path / "test_it.py").write_text(
        "def test_sum(benchmark):\n    benchmark.pedantic(sum, [range(999)], rounds=5)\n"
    )
    command = [sys.executable, "-m", "pytest", "--benchmark-json", "b.json"]
    subprocess.run(command, cwd=tmp_path, env=environment(PYTEST_XDIST_WORKER=""), check=True, capture_output=True)
    assert run_kernelgate("import", tmp_path / "b.json", "--store", tmp_path / "store").returncode == 0
    [run] = [json.loads(path.read_text()) for path in (tmp_path / "store").iterdir()]
    median = json.loads((tmp_path / "b.json").read_text())["benchmarks"][0]["stats"]["median"]
    assert run["environment"]["method"] == "pytest-benchmark"
    assert run["results"][0]["measurement"]["metrics"]["wall_us"]["p50"] == pytest.approx(median * 1e6, abs=0.001)
