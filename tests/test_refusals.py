"""The aggregator, as a client in another language sees it."""

import hashlib
import importlib
import os
import queue
import socket
import sys
import uuid

import grpc
import pyarrow
import pytest
from grpc_tools import protoc
from harness import ROOT, eventually, stop

TEXT = pyarrow.dictionary(pyarrow.int32(), pyarrow.string())
STEP = {
    "start_ns": (pyarrow.int64(), 1),
    "duration_ns": (pyarrow.int64(), 2),
    "source": (TEXT, "explicit"),
    "phase": (TEXT, None),
    "batch_size": (pyarrow.int64(), None),
    "tokens": (pyarrow.int64(), None),
    "step": (pyarrow.int64(), 0),
    "flags": (pyarrow.int32(), 0),
    "attrs": (TEXT, None),
}


@pytest.fixture(scope="module")
def proto(tmp_path_factory):
    folder = tmp_path_factory.mktemp("proto")
    assert protoc.main(["protoc", f"-I{ROOT / 'proto'}", f"--python_out={folder}", "ingest.proto"]) == 0
    sys.path.insert(0, str(folder))
    return importlib.import_module("ingest_pb2")


def zstd(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


def arrow(**changes):
    columns = {name: column for name, column in {**STEP, **changes}.items() if column}
    batch = pyarrow.record_batch({name: pyarrow.array([value], kind) for name, (kind, value) in columns.items()})
    sink = pyarrow.BufferOutputStream()
    with pyarrow.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue().to_pybytes()


def request(proto, process, seq=1, version=1, table="steps", rows=None, objects=(), **sender):
    tables = [{"table": table, "rows": zstd(arrow(step=(pyarrow.int64(), seq))) if rows is None else rows}]
    return proto.PushRequest(
        version=version,
        sender={"process": process, "job": "job", **sender},
        batch={"seq": seq, "rows_sealed": seq, "tables": tables, "objects": objects},
        urgent=True,
    ).SerializeToString()


def push(proto, port, requests, **options):
    channel = grpc.insecure_channel(f"127.0.0.1:{port}", options=[("grpc.enable_http_proxy", 0)])
    call = channel.stream_stream("/gputrace.v1.Ingest/Push", response_deserializer=proto.Ack.FromString)
    return call(iter(requests), timeout=120, **options)


def greeted(stream):
    assert next(stream).seq == 0
    return stream


def refusal(stream):
    with pytest.raises(grpc.RpcError) as refused:
        list(stream)
    return refused.value


def test_bad_requests_are_refused_by_name_and_harm_no_other_stream(site, proto):
    server = site.serve()
    good, bad, outgoing = str(uuid.uuid4()), str(uuid.uuid4()), queue.Queue()
    healthy = greeted(push(proto, server.port, iter(outgoing.get, None)))
    code = {"sha256": hashlib.sha256(b"code").hexdigest(), "kind": "ptx", "code": zstd(b"code")}
    cases = [
        ({"version": 2}, "protocol version 2 is not supported"),
        ({"job": "../x"}, '"../x" is not a job name'),
        ({"job": "none"}, "is not a job name"),
        ({"job": "\x1b[2J"}, "is not a job name"),
        ({"rank": -1}, "rank is negative"),
        ({"host": "h" * 1000}, "over 256 bytes"),
        ({"process": "../../etc"}, "not a UUID"),
        ({"rows": b"junk"}, "not a zstd frame"),
        ({"rows": zstd(b"junk" * 100)}, "bad Arrow IPC data"),
        ({"rows": zstd(arrow()[:-60])}, "bad Arrow IPC data"),
        ({"rows": zstd(arrow())[:-5]}, "bad zstd data"),
        ({"rows": zstd(arrow(flags=None))}, "expected 9 and found 8"),
        ({"rows": zstd(arrow(step=(TEXT, "one")))}, "expected `step` as Int64"),
        ({"rows": zstd(arrow(step=(pyarrow.int64(), None)))}, "'step' is declared as non-nullable"),
        ({"rows": zstd(arrow(phase=(TEXT, "x" * 70_000)))}, "too much text"),
        ({"rows": zstd(bytes(100 << 20))}, "the limit is 67108864"),
        ({"rows": zstd(bytes(40 << 20)) * 2}, "the limit is 67108864"),
        ({"rows": zstd(b"") * 2 + zstd(bytes(100 << 20))}, "bad zstd data"),
        ({"rows": zstd(arrow()) + b"junk"}, "not a zstd frame"),
        ({"rows": bytes(17 << 20)}, "over 16777216 bytes"),
        ({"objects": [{**code, "sha256": "../" + code["sha256"][3:]}]}, "bad hash or kind"),
        ({"objects": [{**code, "kind": "x/../y"}]}, "bad hash or kind"),
        ({"objects": [{**code, "code": zstd(b"other")}]}, "does not match its hash"),
        ({"objects": [{**code, "code": zstd(bytes(129 << 20))}]}, "at most 128 MiB"),
        ({"objects": [code] * 257}, "over 256 code objects"),
        (b"\xff\xff\xff", "not a valid request"),
        (b"\x08\x01", "needs a sender and a batch"),
    ]
    for seq, (fault, cause) in enumerate(cases, start=1):
        message = fault if isinstance(fault, bytes) else request(proto, **{"process": bad, **fault})
        assert cause in refusal(push(proto, server.port, [message])).details()
        outgoing.put(request(proto, good, seq))
        assert next(healthy).seq == seq

    with socket.create_connection(("127.0.0.1", server.port)) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
    outgoing.put(None)
    assert list(healthy) == []
    log = stop(server).stderr
    assert "protocol version 2" in log
    assert "\x1b" not in log
    assert site.query("SELECT process, step FROM steps ORDER BY step") == [(good, seq + 1) for seq in range(len(cases))]
    assert [job["job"] for job in site.jobs()] == ["job"]
    assert [path.name for path in site.folder.iterdir()] == ["store"]
    assert not (site.store / "objects").exists()


def test_a_refused_batch_is_named_and_then_counted_as_lost(site, proto):
    port, process = site.serve().port, str(uuid.uuid4())
    stream = greeted(push(proto, port, [request(proto, process, 1), request(proto, process, 2, rows=b"junk")]))
    assert next(stream).seq == 1
    assert ("gputrace-refused-batch", "2") in refusal(stream).trailing_metadata()
    assert list(push(proto, port, [request(proto, process, 1), request(proto, process, 3)]))[-1].seq == 3
    assert site.query("SELECT step FROM steps ORDER BY ALL") == [(1,), (3,)]
    assert site.query("SELECT source, reason, count FROM gaps") == [("delivery", "dropped", 1)]


def test_a_newer_agents_table_is_a_gap_and_never_a_path(site, proto):
    list(push(proto, site.serve().port, [request(proto, str(uuid.uuid4()), table="../future")]))
    assert site.query("SELECT count, detail LIKE '%future%' FROM gaps") == [(1, True)]
    assert not list(site.folder.rglob("future"))


def test_a_token_is_checked(site, proto):
    port, message = site.serve(env={"GPUTRACE_TOKEN": "right\n"}).port, request(proto, str(uuid.uuid4()))
    for metadata in ([], [("authorization", "Bearer wrong")]):
        assert refusal(push(proto, port, [message], metadata=metadata)).code() == grpc.StatusCode.UNAUTHENTICATED
    assert [ack.seq for ack in push(proto, port, [message], metadata=[("authorization", "Bearer right")])] == [0, 1]


def test_two_aggregators_on_one_store_land_each_batch_once(site, proto):
    ports, processes = [site.serve().port for _ in range(2)], [str(uuid.uuid4()) for _ in range(3)]
    for seq in range(1, 11):
        streams = [push(proto, port, [request(proto, process, seq)]) for port in ports for process in processes]
        assert [[ack.seq for ack in stream] for stream in streams] == [[0, seq]] * 6
    assert site.query("SELECT count(*), count(DISTINCT (process, step)) FROM steps") == [(30, 30)]


def test_a_damaged_job_gets_its_batches_back_and_holds_up_no_other(site, proto):
    for path in ("commits/bad/000000000001.json", f"staging/bad/1-{uuid.uuid4()}"):
        (site.store / "_gputrace" / path).parent.mkdir(parents=True)
        (site.store / "_gputrace" / path).write_text("")
    server = site.serve()
    refused = refusal(push(proto, server.port, [request(proto, str(uuid.uuid4()), job="bad")]))
    assert refused.code() == grpc.StatusCode.UNAVAILABLE
    assert [ack.seq for ack in push(proto, server.port, [request(proto, str(uuid.uuid4()))])] == [0, 1]
    assert "cannot parse" in stop(server).stderr
    assert "job bad is left out" in site.gputrace("jobs", site.store, status=1).stderr


def test_a_full_aggregator_stops_reading_and_goes_on_when_it_can(site, proto):
    server, process = site.serve(), str(uuid.uuid4())
    # Reading the job's first commit blocks, as a store that hangs would.
    obstacle = site.store / "_gputrace" / "commits" / "job" / "000000000001.json"
    obstacle.parent.mkdir(parents=True)
    os.mkfifo(obstacle)
    # Each decodes to 40 MiB, nearly all of it in dictionary entries that no row uses.
    unused = pyarrow.array(["x" * 65_000] * 640)
    phase = pyarrow.DictionaryArray.from_arrays(pyarrow.array([None], pyarrow.int32()), unused)
    batch = pyarrow.ipc.open_stream(arrow()).read_next_batch().set_column(3, "phase", phase)
    sink = pyarrow.BufferOutputStream()
    with pyarrow.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    rows = zstd(sink.getvalue())
    stream = push(proto, server.port, [request(proto, process, seq, rows=rows) for seq in range(1, 41)])

    def peak_mib():
        return int(site.call("grep", "VmHWM", f"/proc/{server.pid}/status").stdout.split()[1]) >> 10

    # One job gets half of the server's 512 MiB.
    eventually(lambda: peak_mib() > 200)
    site.call("sleep", "2")
    assert peak_mib() < 450
    # It moves before the read is let go, or the server's second try could meet it too.
    obstacle.rename(site.folder / "moved").write_text("")
    assert list(stream)[-1].seq == 40
    assert site.value("SELECT count(*) FROM steps") == 40
