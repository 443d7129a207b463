"""`gputrace import`: files as people have them, damaged ones, and limits."""

import gzip
import json
import os
import pickle
import random

import pyarrow
import pytest
from harness import GPUTRACE, finish
from traces import EPOCH_US, database, dump, kernel, save, trace

KERNELS = [kernel(f"café {at}", EPOCH_US + 20 * at, 10.5) for at in range(50)]
TEXT = json.dumps(trace(KERNELS, rank=3), ensure_ascii=False)
PRETTY = json.dumps(trace(KERNELS, rank=3), ensure_ascii=False, indent="\t", sort_keys=True)
ROWS = [(3, f"café {at}", (EPOCH_US + 20 * at) * 1000, 10_500) for at in range(50)]
READ = "SELECT rank, name, start_ns, duration_ns FROM kernels ORDER BY start_ns"


def zstd(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


FORMS = {
    "escaped.json": json.dumps(trace(KERNELS, rank=3)).encode(),
    "mark.json": TEXT.encode("utf-8-sig"),
    "windows.JSON": PRETTY.replace("\n", "\r\n").encode("cp1252"),
    "powershell.json": PRETTY.encode("utf-16"),
    "big-endian.json": TEXT.encode("utf-16-be"),
    "-it's a $(trace) [1] é\n.json": TEXT.encode(),
    os.fsdecode(b"\xff\xfe"): TEXT.encode(),
    "misnamed.json": gzip.compress(TEXT.encode("utf-16")),
    "two-members.gz": gzip.compress(TEXT.encode()[:900]) + gzip.compress(TEXT.encode()[900:]),
    "trace.json.zst": zstd(TEXT.encode()),
    "header-last.json": json.dumps({"traceEvents": KERNELS, "distributedInfo": {"rank": "3"}}).encode(),
    "rank3-open-array.json": (json.dumps(KERNELS)[:-1] + ",\n").encode(),
    "not-a-number.json": TEXT.replace('"device"', '"bandwidth": inf, "x": NaN, "device"').encode(),
}


@pytest.mark.parametrize("name", FORMS, ids=ascii)
def test_a_trace_reads_the_same_however_it_was_saved(site, name):
    (site.folder / name).write_bytes(FORMS[name])
    site.load("--", name)
    assert site.query(READ) == ROWS
    assert site.query("SELECT * FROM gaps") == []


def test_a_pipe_is_read(site):
    finish(site.start(GPUTRACE, "import", "--store", site.store, "--job", "piped", "/dev/stdin"), stdin=TEXT)
    assert site.query(READ) == ROWS


def test_a_file_adds_its_rows_once_whatever_its_name_or_compression(site):
    folder = site.folder / "run 7"
    save(folder / "a.json", trace(KERNELS, rank=3))
    assert "imported 1 file into job run-7: rank 3" in site.load(folder).stdout
    (folder / "copy.gz").write_bytes(gzip.compress((folder / "a.json").read_bytes()))
    save(folder / "b.json", trace(KERNELS, rank=4))
    racing = [site.start(GPUTRACE, "import", "--store", site.store, folder) for _ in range(3)]
    assert all("already in job run-7" in finish(one).stdout for one in racing)
    assert site.query("SELECT attempt, rank, count(*) FROM kernels GROUP BY ALL ORDER BY ALL") == [
        (0, 3, 50),
        (0, 4, 50),
    ]


def test_a_second_file_of_a_rank_is_another_attempt_with_the_files_of_its_time(site):
    for name, rank, start_us in [("a", 0, 0), ("b", 0, 60e6), ("c", 1, 60e6), ("d", 1, 0)]:
        save(site.folder / "cycles" / f"{name}.json", trace([kernel(name, EPOCH_US + int(start_us), 5)], rank))
    site.load("cycles")
    assert site.query("SELECT name, attempt FROM kernels ORDER BY name") == [("a", 0), ("b", 1), ("c", 1), ("d", 0)]


@pytest.mark.parametrize("compress", [bytes, gzip.compress, zstd])
def test_a_cut_file_gives_its_whole_events_and_says_so(site, compress):
    rng = random.Random(1)
    events = [kernel(rng.randbytes(40).hex(), EPOCH_US + 20 * at, 10) for at in range(5000)]
    data = compress(json.dumps(trace(events, rank=0)).encode())
    (site.folder / "cut").write_bytes(data[: len(data) * 3 // 5])
    assert "what came before is kept" in site.load("cut").stderr
    names = [name for (name,) in site.query("SELECT name FROM kernels ORDER BY start_ns")]
    assert len(names) > 2000
    assert names == [event["name"] for event in events[: len(names)]]
    assert site.query("SELECT rank, source, reason FROM gaps") == [(0, "import", "truncated")]
    assert [finding["kind"] for finding in site.report()["findings"]] == ["incomplete"]


def test_damaged_events_are_repaired_or_counted_with_their_offsets(site):
    text = TEXT.replace("café 7", 'say "hi"').replace("café 9", r"C:\work\x.py").replace('"café 11"', "@@")
    (site.folder / "t.json").write_text(text)
    stderr = site.load("t.json").stderr
    offset = text.encode().rindex(b'{"ph"', 0, text.encode().index(b"@@"))
    assert f"skipped 1 of its records as damaged, at byte {offset}" in stderr
    assert "repaired text that was not escaped or not UTF-8 in 2 of its records" in stderr
    assert site.query("SELECT name FROM kernels WHERE name NOT LIKE 'caf%' ORDER BY ALL") == [
        (r"C:\work\x.py",),
        ('say "hi"',),
    ]
    assert (site.value("SELECT count(*) FROM kernels"), site.jobs()[0]["dropped"]) == (49, 1)


def test_times_that_are_missing_or_impossible_keep_their_rows_and_stay_out_of_statistics(site):
    sound = [kernel("sound", EPOCH_US + 1000 * at, 1000) for at in (0, 2, 3)]
    odd = [kernel("outlasts", EPOCH_US + 1000, 10**6), kernel("zero", 0, 0), kernel("negative", EPOCH_US, -5, 8)]
    odd += [kernel("huge", 1e300, 5), kernel("missing", None, 5), kernel("endless", EPOCH_US, 1e15, 9)]
    site.load(save(site.folder / "t.json", trace(sound + odd)))
    assert dict(site.query("SELECT name, flags FROM kernels")) == {
        "sound": 0,
        **dict.fromkeys(["zero", "huge", "missing"], 1),
        **dict.fromkeys(["outlasts", "negative", "endless"], 2),
    }
    assert site.value("SELECT duration_ns FROM kernels WHERE name = 'outlasts'") == 10**9
    [rank] = site.report()["ranks"]
    assert (rank["span_ns"], rank["compute_ns"], rank["overlap"]) == (4_000_000, 3_000_000, None)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return (os.mkdir, (self.path,))


def test_other_kinds_are_refused_by_name_and_the_rest_is_imported(site):
    others = {
        "notes.txt": (b"hello", "text, but not JSON"),
        "config.json": (b'{"layers": [1, 2]}', "JSON with no trace in it"),
        "list.json": (b"[1, 2]", "JSON with no trace in it"),
        "empty.json": (b"", "empty"),
        "traces.zip": (b"PK\x03\x04....", "a zip archive"),
        "r.nsys-rep": (b"NVIDIA Tegra Profiler Report 2026", "nsys export --type sqlite"),
        "code.pkl": (pickle.dumps({"entries": [Payload(str(site.folder / "ran"))]}), "would run code"),
        "weights.pkl": (pickle.dumps({"a": 1}), "no Flight Recorder dump"),
        "\x1b[2Jnoise": (bytes(range(1, 200)), "binary data"),
    }
    folder = save(site.folder / "all" / "good.json", trace(KERNELS, rank=3)).parent
    for name, (data, _) in others.items():
        (folder / name).write_bytes(data)
    database(folder / "other.db", people=[{"name": "x"}])
    os.mkfifo(folder / "pipe")
    (folder / "loop").symlink_to(folder)
    for paths, status in [([folder], 0), ([*(folder / name for name in others), folder / "good.json"], 1)]:
        stderr = site.load(*paths, status=status).stderr
        for name, (_, cause) in others.items():
            assert any(name.replace("\x1b", "?") in line and cause in line for line in stderr.splitlines()), name
        assert "the accepted kinds are PyTorch and Chrome traces" in stderr
        assert site.query(READ) == ROWS
    assert not (site.folder / "ran").exists()
    assert "missing.json: cannot be read: No such file" in site.load("missing.json", status=1).stderr


def shared_forty_deep():
    value = ["x"]
    for _ in range(40):
        value = [value, value]
    return pickle.dumps({"pg_config": value})


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b'{"traceEvents": [{"ph": "X", "args": ' + b"[" * 10**6, "nests over 64 deep"),
        (lambda: b'{"other": ' + b'{"a": ' * 10**5, "nests over 64 deep"),
        (lambda: b'[{"ph": "X", "name": "' + b"x" * (9 << 20) + b'"}]', "a string has over 8 MiB"),
        (lambda: b'[{"ph": "X", "args": [' + b"1," * (9 << 20) + b"1]}]", "a record has over 16 MiB"),
        (lambda: gzip.compress(b"[") + gzip.compress(b" " * (16 << 20)) * 2000, "over 500 times its size"),
        (lambda: zstd(b"[") + zstd(b" " * (16 << 20)) * 2000, "over 500 times its size"),
        (shared_forty_deep, "expand past the limit"),
        (lambda: b"\x80\x02}X\x09\0\0\0pg_config" + b"]" * 10**5 + b"a" * (10**5 - 1) + b"s.", "nests over 64 deep"),
    ],
)
def test_a_file_past_a_limit_is_refused_and_leaves_nothing(site, make, cause):
    (site.folder / "past").write_bytes(make())
    assert cause in site.load("past", status=1).stderr
    assert site.jobs() == []


def test_the_limit_on_size_counts_decompressed_bytes_and_can_be_set(site):
    (site.folder / "t.gz").write_bytes(gzip.compress(TEXT.encode() + b" " * (2 << 20)))
    assert "over 1 MiB; --max-mib" in site.load("--max-mib", 1, "t.gz", status=1).stderr
    site.load("--max-mib", 3, "t.gz")


def test_no_damage_breaks_import_or_report(site):
    rng, folder = random.Random(2), site.folder / "damaged"
    folder.mkdir()
    hung = dump({"0": [0, 1]}, *[("0", seq, "nccl:all_reduce", seq < 9) for seq in range(10)])
    rows = [{"start": at, "end": at + 1, "globalPid": 1 << 24, "demangledName": 1} for at in range(300)]
    sqlite = database(site.folder / "x.sqlite", CUPTI_ACTIVITY_KIND_KERNEL=rows).read_bytes()
    for index, sound in enumerate([TEXT.encode(), pickle.dumps(hung), json.dumps(hung).encode(), sqlite] * 50):
        data = bytearray(sound)
        for _ in range(rng.randrange(1, 12)):
            at = rng.randrange(20, len(data))
            data[at : at + 1] = rng.choice([b"", b'"', b"{", b"]", b"9" * 9, b"-", b"\\", rng.randbytes(1)])
        (folder / f"file-{index}").write_bytes(data)
    importing = site.start(GPUTRACE, "import", "--store", site.store, folder)
    _, stderr = importing.communicate(timeout=120)
    assert importing.returncode in (0, 1)
    assert "panicked" not in stderr
    assert len(site.jobs()) > 20
    for job in site.jobs():
        site.gputrace("report", site.store, "--attempt", job["attempt"])


def test_a_trace_too_large_for_memory_goes_through_a_temporary_file(site):
    count, line = 300_000, json.dumps(kernel("gemm", "START", 1, correlation="ID"))
    lines = (line.replace('"START"', str(EPOCH_US + 2 * at)).replace('"ID"', str(at)) for at in range(count))
    (site.folder / "large.json").write_text("[" + ",".join(lines) + "]")
    assert "temporary file (TMPDIR" in site.load("large.json", env={"TMPDIR": "/absent"}, status=1).stderr
    site.load("large.json")
    assert site.query("SELECT count(DISTINCT correlation), sum(duration_ns) FROM kernels") == [(count, 1000 * count)]
    assert site.value("SELECT sum(total_ns) FROM summaries WHERE name = 'busy'") == 1000 * count


@pytest.mark.parametrize("value", ["", "{'a': 1}", "[1, (2, 3)]", "/data/x", '{"a": {"b": @}}'])
def test_a_bad_value_in_the_header_costs_neither_the_rank_nor_the_events(site, value):
    (site.folder / "t.json").write_text(TEXT.replace('"schemaVersion": 1', f'"mine": {value}'))
    site.load("t.json")
    assert site.query(READ) == ROWS


def test_an_empty_value_keeps_its_event(site):
    (site.folder / "t.json").write_text(TEXT.replace('"device"', '"Process Group Description": , "device"'))
    site.load("t.json")
    assert site.query(READ) == ROWS
