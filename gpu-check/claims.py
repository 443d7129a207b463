"""What must hold on a real GPU, in groups that each run their own jobs."""

import hashlib
import shutil
import statistics
from collections import Counter
from collections.abc import Iterator

from runner import Claim, Row, Run, Runner
from scenes import AFTER, COPY_BYTES, LEAKED_BYTES, REGION, REPLAYS, STEPS, WARM_UP

MAX_SLOWDOWNS = {"training": 0.01, "decoding": 0.02}
MAX_TIME_DIFFERENCE = 0.1
NAME_CUT, CAPTURED = 8, 32


def name_differences(ours: Counter[str], theirs: Counter[str]) -> dict[str, int]:
    """Counts that differ, by name. Names that the profiler left mangled are compared in total."""
    mangled = Counter({name: count for name, count in theirs.items() if name.startswith("_Z") and name not in ours})
    extra, missing = ours - theirs, theirs - mangled - ours
    if not missing and sum(extra.values()) == sum(mangled.values()):
        return {}
    return {**extra, **{name: -count for name, count in (missing + mangled).items()}}


def of_the_trace(run: Run) -> Iterator[Claim]:
    tables, kernels = run.tables, run.within(REGION, "kernels")
    yield Claim("The job exits 0, having forked", run.status == 0, run.result)
    steps = sorted(step["step"] for step in tables["steps"])
    yield Claim("Every step is there once", steps == list(range(WARM_UP + STEPS)), steps)
    yield Claim("Nothing is reported missing", not run.gaps(), run.gaps())
    by_step = Counter(kernel["step"] for kernel in kernels)
    is_even = set(by_step) == set(range(WARM_UP, WARM_UP + STEPS)) and len(set(by_step.values())) == 1
    yield Claim("Each step has the kernels that it launched", is_even, dict(by_step))
    flags = Counter(kernel["flags"] for kernel in tables["kernels"] if kernel["flags"] & ~NAME_CUT)
    yield Claim("Every kernel has a time and a launch", bool(kernels) and not flags, f"flags {dict(flags)}")
    launches = [call for call in tables["calls"] if "LaunchKernel" in call["name"]]
    named = Counter((call["correlation"], call["kernel"]) for call in launches)
    is_paired = named == Counter((kernel["correlation"], kernel["name"]) for kernel in tables["kernels"])
    evidence = f"{len(launches)} launches, {len(tables['kernels'])} kernels"
    yield Claim("Each kernel has one launch, which names it", bool(kernels) and is_paired, evidence)
    kinds = Counter((call["name"], bool(call["shape"])) for call in launches)
    yield Claim("Launches are interposed, cuBLAS's too", bool(kinds) and all(shape for _, shape in kinds), dict(kinds))
    copies = sorted(copy["kind"] for copy in run.within(REGION, "copies") if copy["bytes"] == COPY_BYTES)
    yield Claim("Copies have their direction and size", copies == ["device_to_host", "host_to_device"], copies)
    signs, of_the_driver = {"alloc": 1, "free": -1}, [row for row in tables["memory"] if row["allocator"] != "pytorch"]
    held = sum(signs.get(row["action"], 0) * row["bytes"] for row in of_the_driver if row["space"] == "device")
    reserved = run.result.get("reserved", -1)
    yield Claim("Allocations add up to PyTorch's", 0 <= held - reserved < 256 << 20 < reserved, f"{held} of {reserved}")
    devices = [(row["name"], row["physical_device"], row["uuid"]) for row in tables["devices"] if row["device"] == 0]
    is_described = len(devices) == 1 and devices[0][0] == run.result.get("device") and None not in devices[0]
    yield Claim("The device is described", is_described, devices)
    gauges = {row["name"]: row["value"] for row in tables["metrics"] if row["device"] == 0}
    has_gauges = gauges.get("memory_used_bytes", 0) > reserved > 0 and "throttle_reasons" in gauges
    yield Claim("NVML gives its gauges", has_gauges, gauges)


def training(runner: Runner) -> Iterator[Claim]:
    whole = runner.run("torch_job.py", "plain")
    yield from of_the_trace(whole)
    kernels = whole.within(REGION, "kernels")
    profile = runner.run("torch_job.py", "profiled", traced=False).result.get("profiles", [{}])[0]
    ours, theirs = Counter(kernel["name"] for kernel in kernels), Counter[str](profile.get("names", []))
    differences = {name[:100]: count for name, count in name_differences(ours, theirs).items()}
    evidence = differences or f"{len(kernels)} kernels of {len(ours)} names"
    yield Claim("Kernel names and counts match torch.profiler", bool(kernels) and not differences, evidence)
    ratio = sum(kernel["duration_ns"] or 0 for kernel in kernels) / 1000 / (profile.get("total_us") or 1)
    yield Claim("Total kernel time is within 10% of its", abs(ratio - 1) <= MAX_TIME_DIFFERENCE, f"ratio {ratio:.3f}")


def default(runner: Runner) -> Iterator[Claim]:
    # With no rank, it would take orders only after 30 s.
    run = runner.run("torch_job.py", "asked", GPUTRACE_RECORD="", GPUTRACE_RANK="0")
    tables, kernels = run.tables, run.within(REGION, "kernels")
    steps = sorted(step["step"] for step in tables["steps"])
    is_whole = run.status == 0 and steps == list(range(WARM_UP + 2 * STEPS))
    yield Claim("By default, and through two orders, every step is there", is_whole, (run.status, steps))
    launches = Counter(call["step"] for call in tables["calls"] if call["shape"] and call["step"] in steps)
    gauges = {row["name"] for row in tables["metrics"] if row["device"] == 0}
    has_the_rest = sorted(launches) == steps and "sm_clock_mhz" in gauges
    yield Claim("Each has its launches, and the device its gauges", has_the_rest, (dict(launches), gauges))
    timed = Counter(kernel["name"] for kernel in kernels if kernel["duration_ns"])
    launched = Counter(call["kernel"] for call in run.within(REGION, "calls") if call["shape"])
    is_exact = timed == launched + Counter({"(graph)": REPLAYS}) and run.result.get("value") == 1 + REPLAYS
    evidence = f"{timed.total()} timed, {launched.total()} launched, {run.result}, {run.gaps()}"
    yield Claim("An order times each kernel, and a graph from before", is_exact, evidence)
    others = len(tables["kernels"]) - len(kernels)
    yield Claim("None is timed before it, or after the next", bool(kernels) and not others, others)


def memory(runner: Runner) -> Iterator[Claim]:
    run = runner.run("torch_job.py", "leaking", GPUTRACE_RECORD="+ops")
    refused = [row for row in run.tables["snapshots"] if row["failed_bytes"] and row["allocator"] == "pytorch"]
    held = sum(row["bytes"] for row in refused)
    yield Claim("Tensors' blocks add up to PyTorch's", held == run.result.get("allocated"), (held, run.result))
    owners = {row["owner"] for row in refused if row["bytes"]}
    yield Claim("They have their owners", {"weights", "gradients", "optimizer_state"} <= owners, owners)
    found = {finding["kind"]: finding["evidence"] for finding in run.report.get("findings", [])}
    leak, oom = found.get("leak", {}), found.get("oom", {})
    is_found = leak.get("bytes_per_step") == LEAKED_BYTES and "in leaking" in (leak.get("place") or "")
    yield Claim("A leak is found, with its line", is_found, leak)
    yield Claim("A refusal is found, with the free memory", bool(oom.get("free_bytes")), run.report.get("verdict"))
    ops = {row["correlation"] for row in run.tables["ranges"] if row["kind"] == "op"}
    linked = Counter(call["op"] in ops for call in run.tables["calls"] if call["shape"])
    yield Claim("Each launch has its operator", set(linked) == {True}, dict(linked))


def kills(runner: Runner) -> Iterator[Claim]:
    run = runner.run("torch_job.py", "killed")
    kept = len(run.within(REGION, "kernels"))
    launched = sum("LaunchKernel" in call["name"] for call in run.within(REGION, "calls"))
    yield Claim("SIGKILL loses no kernel that ended 3 s before", kept == launched > 0, f"{kept} of {launched}")
    run = runner.run("torch_job.py", "stuck", GPUTRACE_STALL="3s")
    launches = [call["kernel"] for call in run.tables["calls"] if "spin_kernel" in (call["kernel"] or "")]
    waits = {row["name"] for row in run.tables["pending"]}
    is_known = len(launches) == 1 and "cuCtxSynchronize" in waits and ("hang", []) in run.findings()
    yield Claim("A kernel that never ends is a hang, with its launch", is_known, (launches, waits, run.findings()))


def profiler(runner: Runner) -> Iterator[Claim]:
    run = runner.run("torch_job.py", "profiled")
    counts = [len(profile["names"]) for profile in run.result.get("profiles", [])]
    after = run.within(AFTER, "kernels")
    is_whole = len(counts) == 2 and counts[0] == counts[1] > 0 and len(after) == sum(counts)
    yield Claim("torch.profiler gets its kernels, twice, and gputrace resumes", is_whole, (counts, len(after)))
    theirs = [round(profile["total_us"]) for profile in run.result.get("profiles", [])]
    starts = {call["correlation"]: call["start_ns"] for call in run.tables["calls"]}
    delays = [(kernel["start_ns"] or 0) - starts[kernel["correlation"]] for kernel in after] or [-(10**9)]
    ours = sum(kernel["duration_ns"] or 0 for kernel in after) // 1000
    is_timed = min(delays) > -(10**6) and max(delays) < 10**10 and all(0.2 < ours / 2 / (us or 1) < 5 for us in theirs)
    yield Claim("Both have sound times", is_timed, f"{theirs} and {ours} us, {min(delays)} to {max(delays)} ns late")
    pauses = [gap["duration_ns"] for gap in run.tables["gaps"] if gap["reason"] == "paused" and gap["duration_ns"]]
    yield Claim("Each pause is a gap", len(pauses) == 2, run.gaps())


def code(runner: Runner) -> Iterator[Claim]:
    run = runner.run("torch_job.py", "compiled", GPUTRACE_RECORD="+code")
    kernels = run.within(REGION, "kernels")
    names = [kernel["name"][:40] for kernel in kernels]
    has_all = "double" in names and any(name.startswith("triton_") for name in names) and len(names) >= 3
    yield Claim("Triton, torch.compile and cuBLAS are traced", has_all, names)
    files = {path.stem: path.read_bytes() for path in (run.store / "objects").glob("*")}
    is_stored = all(hashlib.sha256(data).hexdigest() == name for name, data in files.items())
    unlinked = {kernel["name"][:60] for kernel in run.tables["kernels"] if kernel["code"] not in files}
    sources = Counter((row["source"], row["action"]) for row in run.tables["code_objects"])
    evidence = f"{sum(map(len, files.values())) >> 20} MiB, {dict(sources)}, unlinked {unlinked}, {run.gaps()}"
    yield Claim("Every kernel is linked to stored code", bool(kernels) and is_stored and not unlinked, evidence)


def driver(runner: Runner) -> Iterator[Claim]:
    untraced = runner.run("driver_job.py", "failures", traced=False).result
    for record in ("+code", "+code,-kernels"):
        run = runner.run("driver_job.py", "failures", GPUTRACE_RECORD=record)
        calls = [(call["name"], call["result"]) for call in run.tables["calls"] if call["result"]]
        has_failures = run.result == untraced and calls[-2:] == [("cuMemAlloc", 2), ("cuLaunchKernel", 1)]
        yield Claim(f"Failing calls keep their results ({record})", has_failures, calls)
    events = [(row["action"], row["bytes"]) for row in run.tables["memory"]]
    expected = [("alloc", COPY_BYTES), ("free", COPY_BYTES), ("oom", 1 << 46)]
    yield Claim("Memory has the program's events and no others", events == expected, events)
    yield Claim("Compiling from PTX is found", ("jit", []) in run.findings(), run.findings())


def tools(runner: Runner) -> Iterator[Claim]:
    for tool, success in (("compute-sanitizer", "ERROR SUMMARY: 0 errors"), ("ncu", "from_ptx")):
        if not shutil.which(tool):
            yield Claim(f"{tool} is installed", False, "it is not on the path")
            continue
        under = [tool, *["--clock-control", "none"] * (tool == "ncu")]
        run = runner.run("driver_job.py", "launches", under=under)
        launches = [call["kernel"] for call in run.tables["calls"] if call["shape"]]
        works = success in run.log and launches == ["from_ptx"] and any("cupti" in gap for gap in run.gaps())
        yield Claim(f"{tool} works, and launches are recorded", works, (launches, run.gaps()) if works else run.log)


def graphs(runner: Runner) -> Iterator[Claim]:
    untraced = runner.run("torch_job.py", "graphs", traced=False).result
    whole = runner.run("torch_job.py", "graphs")
    by_node = runner.run("torch_job.py", "graphs", GPUTRACE_RECORD="+graph_nodes")
    contents = [(result.get("nodes"), result.get("value")) for result in (untraced, whole.result, by_node.result)]
    yield Claim("A captured graph is as it is untraced", contents == [(10, 1 + 10 * REPLAYS)] * 3, contents)
    replays = Counter(kernel["name"] for kernel in whole.within(REGION, "kernels") if kernel["duration_ns"])
    captured = sum(bool(call["flags"] & CAPTURED) for call in whole.tables["calls"])
    yield Claim("A replay is one row", replays == {"(graph)": REPLAYS} and captured == 10, (replays, captured))
    nodes = [kernel for kernel in by_node.within(REGION, "kernels") if kernel["graph"]]
    yield Claim("With +graph_nodes each node is one", len(nodes) == 10 * REPLAYS, len(nodes))
    seen = [result.get("profiled") for result in (untraced, by_node.result, whole.result)]
    evidence = f"{seen[0]} untraced, {seen[1]} with it, {seen[2]} without"
    yield Claim("And torch.profiler then sees inside graphs", seen[0] == seen[1] == 10, evidence)


def nccl(runner: Runner) -> Iterator[Claim]:
    untraced, run = (runner.run("nccl_job.py", "exchange", traced) for traced in (False, True))
    is_same = run.status == 0 and bool(run.result) and run.result == untraced.result
    yield Claim("Two NCCL ranks give the same result and graph", is_same, (run.result, untraced.result))
    rows = sorted(run.tables["collectives"], key=lambda row: row["seq"] or 0)

    def of(rank: int, *ops: str) -> list[tuple[object, ...]]:
        own = [row for row in rows if row["rank"] == rank and row["op"] in ops]
        return [(row["seq"], row["op"], row["bytes"], row["dtype"]) for row in own]

    both = [("all_reduce", 4 << 20, "float32"), ("all_gather", 4000, "bfloat16")]
    expected = [(seq, *both[seq % 2]) for seq in range(2 * STEPS + 1)]
    found = [of(rank, "all_reduce", "all_gather") for rank in (0, 1)]
    yield Claim("Collectives are numbered and sized, once each", found == [expected] * 2, found[0][:3] + found[1][-1:])
    pairs = Counter((row["rank"], row["op"], row["peer"]) for row in rows if row["op"] in ("send", "recv"))
    yield Claim("Sends and receives have their peer", pairs == {(0, "send", 1): STEPS, (1, "recv", 0): STEPS}, pairs)
    kernels = [kernel for kernel in run.tables["kernels"] if kernel["category"] == "communication"]

    def error_ns(row: Row) -> int:
        own = (kernel for kernel in kernels if kernel["rank"] == row["rank"] and kernel["duration_ns"])
        errors = (abs(one["start_ns"] - row["start_ns"]) + abs(one["duration_ns"] - row["duration_ns"]) for one in own)
        return int(min(errors, default=10**9))

    # The last comes after a capture, and so has none.
    errors = [error_ns(row) if row["duration_ns"] else 10**9 for row in rows if row["seq"] != 2 * STEPS] or [10**9]
    evidence = f"median {statistics.median(errors)} ns, worst {max(errors)} ns; {run.gaps()}"
    yield Claim("Their times are those of CUPTI's kernels", statistics.median(errors) < 100_000, evidence)


def hang(runner: Runner) -> Iterator[Claim]:
    for record in ("", "+kernels"):
        run = runner.run("nccl_job.py", "hang", GPUTRACE_STALL="3s", GPUTRACE_RECORD=record)
        is_named, verdict = ("hang", [1]) in run.findings(), run.report.get("verdict")
        yield Claim(f"A hang inside NCCL names the absent rank ({record or 'default'})", is_named, verdict)


def overhead(runner: Runner, rounds: int, record: str) -> Iterator[Claim]:
    def timed(traced: bool) -> Row:
        return runner.run("torch_job.py", "timed", traced, read=False, GPUTRACE_RECORD=record).result

    pairs = [(timed(False), timed(True)) for _ in range(rounds)]
    if not all(before and after for before, after in pairs):
        yield Claim("The timed runs finish", False, pairs)
        return
    for work, limit in MAX_SLOWDOWNS.items():
        slowdowns = [after[work] / before[work] - 1 for before, after in pairs]
        untraced = statistics.median(before[work] for before, _ in pairs)
        evidence = f"{', '.join(f'{slowdown:+.2%}' for slowdown in slowdowns)} of {untraced * 1000:.2f} ms"
        yield Claim(f"{work.title()} is at most {limit:.0%} slower", statistics.median(slowdowns) <= limit, evidence)
    added = {name: statistics.median(after[name] - before[name] for before, after in pairs) for name in pairs[0][0]}
    usual = statistics.median(before["launching"] for before, _ in pairs)
    print(f"      A launch of {usual * 1e6:.2f} us gains {added['launching'] * 1e6:.2f}; {added['mib']:+.0f} MiB")
