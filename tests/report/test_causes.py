"""The sentences that say why a measurement differs from another."""

from kernelgate.records.measurement import GpuKernel, Measurement, Summary
from kernelgate.report.causes import describe_differences, summarise_differences


def test_the_cause_names_the_kernel_that_moved_most_and_what_differs_in_it():
    def measured(time, spills, syncs, *others):
        main = GpuKernel("attend", 1, time, [8], {"BLOCK": "64"}, 255, spills, 1024, f"code{spills}")
        metrics = {"device_us": Summary.exactly(time), "syncs": Summary.exactly(syncs)}
        return Measurement(metrics, kernels=[*others, GpuKernel("plan", 1, 2.0), main])

    copy = GpuKernel("Memcpy DtoH", 1, 1.5)
    versions = {"triton": "3.6"}, {"triton": "3.7"}
    differences = describe_differences(measured(100, 0, 0), measured(120, 6, 1, copy), versions)
    assert [(difference.kind, difference.kernel, difference.fields) for difference in differences] == [
        ("kernel_changed", "attend", ["spills", "code"]),
        ("kernel_added", "Memcpy DtoH", []),
        ("syncs", "", []),
        ("version", "", []),
    ]
    assert [difference.text for difference in differences] == [
        "attend: 100 µs → 120 µs, spills 0 → 6, code code0 → code6",
        "Memcpy DtoH: new (launched 1×, 1.5 µs)",
        "host syncs 0 → 1",
        "triton 3.6 → 3.7",
    ]


def test_more_memory_is_named_before_a_kernel_whose_time_only_wavered():
    def measured(time, peak):
        metrics = {"device_us": Summary.exactly(time), "peak_bytes": Summary.exactly(peak)}
        return Measurement(metrics, kernels=[GpuKernel("attend", 1, time)])

    differences = describe_differences(measured(10.6, 8 << 20), measured(10.8, 9 << 20), ({}, {}))
    assert [difference.text for difference in differences] == [
        "it holds 1 MiB more at its peak",
        "attend: 10.6 µs → 10.8 µs",
    ]


def test_a_name_or_constant_that_was_cut_for_storing_is_marked():
    def measured(sizes):
        kernel = GpuKernel(("elementwise<float, " * 9)[:120], 1, 5.0, constants={"SIZES": sizes[:60]})
        return Measurement({"device_us": Summary.exactly(5)}, kernels=[kernel])

    [difference] = describe_differences(measured("(8,)"), measured(str((16384,) * 12)), ({}, {}))
    name, _, change = difference.text.partition(": ")
    assert name.endswith("…") and change.startswith("SIZES (8,) → (16384, ") and "16384, …" in change


def test_the_summary_names_a_few_of_many_changed_constants():
    def measured(value):
        kernel = GpuKernel("attend", 1, 5.0, code="c0de", constants=dict.fromkeys("ABCDE", value))
        return Measurement({"device_us": Summary.exactly(5)}, kernels=[kernel])

    differences = describe_differences(measured("16"), measured("32"), ({}, {}))
    assert summarise_differences(differences) == "another A, B, C and 2 more"
