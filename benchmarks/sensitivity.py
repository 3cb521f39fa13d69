"""On a GPU: whether identical code raises an alarm, and whether a slowdown of about 10% is blocked."""

from collections import Counter

from .scratch import Session, edit, nox, scratch_copy

REPEATS = 5
SWEEP = ("--op", "softmax", "-k", "rows:2048")


def summarise(title: str, session: Session) -> None:
    timed = [result for result in session.run["results"] if result.get("comparisons")]
    device = [result["comparisons"][0] for result in timed]
    changes = sorted(each["after"]["typical"] / each["before"]["typical"] - 1 for each in device)
    print(f"{title}: exit {session.code} in {session.seconds:.0f} s, {dict(Counter(it['verdict'] for it in timed))}")
    print(
        f"  device time {changes[0]:+.1%} to {changes[-1]:+.1%}, median {changes[len(changes) // 2]:+.1%}", flush=True
    )


def main() -> None:
    with scratch_copy() as copy:
        accepted = nox(copy, "perf", *SWEEP, "--no-peers", "--accept")
        print(f"accepted {len(accepted.run['results'])} cases on {accepted.run['environment']['hardware']}")
        for repeat in range(REPEATS):
            summarise(f"identical code, run {repeat + 1}", nox(copy, "perf", *SWEEP, "--no-peers"))

        # A sixth more programs, which do the first rows again: the same results, more slowly.
        kernel = copy / "kernels/softmax.py"
        edit(
            kernel,
            "tl.program_id(0).to(tl.int64) * ROWS",
            "(tl.program_id(0) % tl.cdiv(rows, ROWS)).to(tl.int64) * ROWS",
        )
        edit(kernel, "ceil_div(rows, tile_rows),", "ceil_div(rows, tile_rows) * 7 // 6,")
        summarise("slower kernel, perf", nox(copy, "perf", *SWEEP, "--no-peers"))


if __name__ == "__main__":
    main()
