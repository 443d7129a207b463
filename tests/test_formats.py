"""What each format's records become."""

import gzip
import json
import pickle
import sys

import pytest
from harness import PROGRAMS, faults
from traces import EPOCH_US, all_reduce, database, dump, event, kernel, save, trace

BASE_NS = 1_750_000_000 * 10**9


def test_kinetos_records_get_their_base_steps_launches_and_groups(site):
    memory = {
        "Bytes": -512,
        "Addr": 4096,
        "Device Id": 1,
        "Device Type": 1,
        "Total Allocated": 64,
        "Total Reserved": 2048,
    }
    send = {"Collective name": "send", "Dst Rank": 1, "dtype": "BFloat16", "In msg nelems": 4, "Seq": 9}
    events = [
        # Launched in step 5, and run during step 6.
        kernel("gemm", 1150.001, 20, correlation=1, grid=[4, 2, 1], block=[128, 1, 1], device=1),
        event("cuda_runtime", "cudaLaunchKernel", 1010, 5, correlation=1),
        event("gpu_memcpy", "Memcpy HtoD (Pinned -> Device)", 1160, 30, device=1, stream=8, bytes=64),
        event("Memset", "Memset (Device)", 1120, 1, device=1, stream=8),
        event("cuda_sync", "Stream Sync", 1000, 200),
        event("gpu_user_annotation", "ProfilerStep#5", 1150, 20),
        event("user_annotation", "ProfilerStep#5", 1000, 100),
        event("user_annotation", "ProfilerStep#6", 1100, 100),
        event("user_annotation", "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", 1121, 20),
        event("user_annotation", "nccl:send", 1105, 2),
        event("cpu_op", "record_param_comms", 1105, 2, **send, **{"External id": 77, "Process Group Name": "pp"}),
        kernel("ncclDevKernel_SendRecv", 1190, 5, 20, device=1, **{"External id": 77}),
        {"ph": "i", "name": "[memory]", "ts": 1110, "tid": 7, "args": memory},
    ]
    document = trace(events, baseTimeNanoseconds=BASE_NS, deviceProperties=[{"id": 1, "name": "H100", "numSms": 132}])
    document = {"distributedInfo": {"rank": 2, "pg_config": [{"pg_name": "pp", "ranks": [2, 6]}]}, **document}
    assert "cuda_sync (1)" in site.load(save(site.folder / "t.json", document)).stderr

    assert site.query("SELECT start_ns, step, grid_x, grid_y FROM kernels WHERE name = 'gemm'") == [
        (BASE_NS + 1_150_001, 5, 4, 2)
    ]
    assert site.query("SELECT name, kernel, step FROM calls") == [("cudaLaunchKernel", "gemm", 5)]
    assert site.query("SELECT kind, bytes FROM copies ORDER BY ALL") == [("fill", None), ("host_to_device", 64)]
    assert site.query("SELECT step, source FROM steps ORDER BY ALL") == [(5, "explicit"), (6, "explicit")]
    collectives = "SELECT op, comm, seq, peer, bytes, dtype, timing, step FROM collectives"
    assert site.query(collectives) == [("send", "pp", None, 6, 8, "bfloat16", "device", 6)]
    assert site.query("SELECT comm, size, group_rank, members FROM groups") == [("pp", 2, 0, "2,6")]
    assert site.query("SELECT device, name, compute_units FROM devices") == [(1, "H100", 132)]
    blocks = "SELECT time_ns, action, device, address, bytes, allocated_bytes, reserved_bytes, step FROM memory"
    assert site.query(blocks) == [(BASE_NS + 1_110_000, "free", 1, 4096, 512, 64, 2048, 6)]
    assert site.report()["ranks"][0]["host_during_idle_ns"] == {"data": 20_000, "other": 9_001}


def test_a_trace_that_pytorch_writes_here_is_read(site):
    program = """
import torch
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
with torch.profiler.profile(profile_memory=True, with_stack=True) as profile:
    for _ in range(3):
        model(torch.ones(8)).sum().backward()
        optimizer.step()
profile.export_chrome_trace("real.json")
print(sum(event.name == "aten::linear" for event in profile.events()))
"""
    linears = int(site.call(sys.executable, "-c", program).stdout)
    site.load("real.json")
    assert site.query("SELECT step FROM ranges WHERE name = 'aten::linear' AND kind = 'op' ORDER BY ALL") == [
        (step,) for step in range(linears)
    ]
    assert site.query("SELECT step, source FROM steps ORDER BY ALL") == [(step, "optimizer") for step in range(3)]
    assert site.query("SELECT DISTINCT action, space FROM memory ORDER BY ALL") == [("alloc", "host"), ("free", "host")]


def test_chromes_begin_and_end_events_are_paired(site):
    def at(phase, name, time, **more):
        return {"ph": phase, "name": name, "ts": time, "pid": 1, "tid": 1, **more}

    events = [at("B", "outer", 0), at("B", "inner", 1), at("b", "async", 2, id="0x1"), at("E", "", 3), at("E", "", 9)]
    events += [at("e", "async", 7, id="0x1"), at("i", "mark", 4), at("B", "open", 10), at("E", "", 5, tid=2), {}]
    site.load(save(site.folder / "t.json", events))
    assert site.query("SELECT name, start_ns, duration_ns, flags FROM ranges ORDER BY start_ns") == [
        ("outer", 0, 9000, 0),
        ("inner", 1000, 2000, 0),
        ("async", 2000, 5000, 0),
        ("mark", 4000, 0, 0),
        ("open", 10000, None, 4),
    ]
    assert site.query("SELECT reason, count FROM gaps") == [("dropped", 1)]


def test_ascends_spellings(site):
    def task(name, time, **args):
        return {"ph": "X", "name": name, "ts": f"{EPOCH_US + time}.010", "dur": 2, "pid": 4, "tid": 3, "args": args}

    events = [
        task("MatMulV2", 10, connection_id=5, **{"Task Type": "AI_CORE", "Physic Stream Id": 2}),
        task("AscendCL@aclnnMatmul", 0, connection_id=5),
        task("MEMCPY_ASYNC", 20, **{"Task Type": "SDMA_SQE"}),
        task("EVENT_WAIT", 12, **{"Task Type": "EVENT_WAIT_SQE"}),
        task("hcom_allReduce__503_0_1", 30, count=100, data_type="BFP16"),
        task("hcom_allReduce__503_0_1", 30, **{"Task Type": "COMMUNICATION"}),
        task("Computing", 10),
    ]
    save(site.folder / "w_ascend_pt" / "profiler_info_6.json", {"config": {}})
    save(site.folder / "w_ascend_pt" / "ASCEND_PROFILER_OUTPUT" / "trace_view.json", events)
    site.load("w_ascend_pt")
    assert site.query("SELECT rank, start_ns % 1000, category, stream FROM kernels ORDER BY start_ns") == [
        (6, 10, "compute", 2),
        (6, 10, "communication", None),
    ]
    assert site.query("SELECT name, kernel FROM calls") == [("aclnnMatmul", "MatMulV2")]
    assert site.query("SELECT op, comm, bytes, dtype, backend FROM collectives") == [
        ("all_reduce", "503", 200, "bfloat16", "hccl")
    ]
    assert (site.value("SELECT count(*) FROM copies"), site.query("SELECT * FROM ranges")) == (1, [])


@pytest.mark.parametrize("sort_keys", [False, True])
def test_rocprof(site, sort_keys):
    def record(kind, start, **fields):
        common = {"operation": 1, "thread_id": 9, "correlation_id": {"internal": start}}
        return {"kind": kind, "start_timestamp": start, "end_timestamp": start + 5, **common, **fields}

    cpu, gpu, sizes = {"handle": 1}, {"handle": 2}, {"x": 1000, "y": 1, "z": 1}
    dispatch = {"agent_id": gpu, "kernel_id": 8, "grid_size": sizes, "workgroup_size": {**sizes, "x": 256}}
    process = {
        "metadata": {"pid": 908, "node": {"hostname": "mi"}},
        "agents": [{"id": cpu, "type": 1}, {"id": gpu, "type": 2, "gpu_index": 3, "name": "gfx950"}],
        "strings": {
            "buffer_records": [{"operations": ["", "hipLaunchKernel"]}],
            "marker_api": [{"key": 40, "value": "fwd"}],
        },
        "kernel_symbols": [{"kernel_id": 8, "formatted_kernel_name": "gemm"}],
        "buffer_records": {
            "kernel_dispatch": [record(11, 20, dispatch_info=dispatch, correlation_id={"internal": 10})],
            "hip_api": [record(0, 10)],
            "memory_copy": [record(10, 30, bytes=64, src_agent_id=cpu, dst_agent_id=gpu)],
            "marker_api": [record(7, 40)],
        },
    }
    (site.folder / "results.json").write_text(json.dumps({"rocprofiler-sdk-tool": [process]}, sort_keys=sort_keys))
    site.load("results.json")
    assert site.query("SELECT name, device, grid_x, block_x, duration_ns FROM kernels") == [("gemm", 3, 4, 256, 5)]
    assert site.query("SELECT name, kernel FROM calls") == [("hipLaunchKernel", "gemm")]
    assert site.query("SELECT kind, bytes, device FROM copies") == [("host_to_device", 64, 3)]
    assert site.query("SELECT name, source FROM ranges") == [("fwd", "roctx")]
    assert site.query("SELECT host, pid, vendor, architecture FROM processes JOIN devices USING (process)") == [
        ("mi", 908, "amd", "gfx950")
    ]


def test_an_nsight_export_whole_compressed_and_cut(site):
    def work(pid, at):
        return {
            "start": 100 + at,
            "end": 101 + at,
            "globalPid": pid << 24,
            "deviceId": 0,
            "streamId": 7,
            "correlationId": at + 1,
        }

    path = database(
        site.folder / "a?b%.sqlite",
        StringIds=[{"id": 1, "value": "gemm"}, {"id": 2, "value": "cudaLaunchKernel_v7000"}],
        TARGET_INFO_SESSION_START_TIME=[{"utcEpochNs": BASE_NS}],
        TARGET_INFO_GPU=[{"id": 5, "name": "H100", "uuid": "abc"}],
        TARGET_INFO_CUDA_DEVICE=[{"pid": 11, "cudaId": 0, "gpuId": 5}],
        CUPTI_ACTIVITY_KIND_RUNTIME=[
            {"start": 50, "end": 60, "globalTid": 11 << 24 | 13, "correlationId": 1, "nameId": 2}
        ],
        CUPTI_ACTIVITY_KIND_MEMCPY=[{**work(12, 9000), "bytes": 8, "copyKind": 2}],
        NVTX_EVENTS=[
            {"start": 40, "end": 70, "eventType": 59, "text": "aten::mm, op_id = 4", "globalTid": 11 << 24 | 13}
        ],
        CUPTI_ACTIVITY_KIND_KERNEL=[{**work(11 + at % 2, at), "demangledName": 1} for at in range(4000)],
    )
    site.load(path)
    assert sorted(file.name for file in site.folder.iterdir()) == [path.name, "store"]
    each = "SELECT pid, count(*), min(start_ns) FROM kernels JOIN processes USING (process) GROUP BY ALL ORDER BY ALL"
    assert site.query(each) == [(11, 2000, BASE_NS + 100), (12, 2000, BASE_NS + 101)]
    assert site.query("SELECT name, thread, kernel FROM calls") == [("cudaLaunchKernel", 13, "gemm")]
    assert site.query("SELECT name, kind FROM ranges") == [("aten::mm", "op")]
    assert site.query("SELECT kind FROM copies") == [("device_to_host",)]
    assert site.query("SELECT uuid FROM devices WHERE name = 'H100'") == [("GPU-abc",)]

    (site.folder / "packed").write_bytes(gzip.compress(path.read_bytes()))
    assert "already" in site.load("--job", site.jobs()[0]["job"], "packed").stdout
    (site.folder / "cut").write_bytes(path.read_bytes()[:-30_000])
    assert "CUPTI_ACTIVITY_KIND_KERNEL cannot be read past row" in site.load("cut").stderr
    assert 1000 < site.value("SELECT count(*) FROM kernels WHERE job = 'cut'") < 4000


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_dump_in_any_protocol_whole_and_cut(site, protocol):
    entries = [("0", seq, "nccl:_all_gather_base", seq < 40, {"output_sizes": [[2, 8]]}) for seq in range(1, 41)]
    data = pickle.dumps(dump({"0": [4, 5]}, *entries), protocol)
    (site.folder / "nccl_trace_5").write_bytes(data)
    site.load("nccl_trace_5")
    rows = "SELECT rank, op, comm, bytes, dtype, flags, max(seq) FROM collectives GROUP BY ALL ORDER BY ALL"
    assert site.query(rows) == [
        (5, "all_gather", "0", 64, "float32", 1, 39),
        (5, "all_gather", "0", 64, "float32", 4, 40),
    ]
    (site.folder / "cut_5").write_bytes(data[: len(data) // 2])
    assert "breaks off" in site.load("cut_5").stderr
    assert 10 < site.value("SELECT count(*) FROM collectives WHERE job = 'cut_5' AND flags = 1") < 25


def test_dumps_that_pytorch_writes_here_name_the_rank_that_wrote_none(site):
    site.call(sys.executable, PROGRAMS / "dumps.py", env={"TORCH_FR_BUFFER_SIZE": 100})
    for form in ("pickle", "json"):
        site.load(form)
        report = site.report()
        assert faults(report) == {"hang": [2]}
        assert ("dumps.py:" in report["verdict"]) == (form == "pickle")


def test_a_shortened_list_of_members_is_not_believed(site):
    shortened = all_reduce(EPOCH_US, 5, [], **{"Process Group Ranks": "[0, 1, 2, ..., 127]", "Group size": 128})
    site.load(save(site.folder / "t.json", trace([shortened], rank=0)))
    assert site.query("SELECT size, members FROM groups") == [(128, None)]


@pytest.mark.parametrize(
    ("peer", "more", "expected"),
    [(2, {}, 4), (6, {}, 6), (2, {"In split size": "[]"}, 2)],
    ids=["index", "rank", "pytorch"],
)
def test_a_peer_is_a_rank_of_the_job_however_it_was_given(site, peer, more, expected):
    send = all_reduce(EPOCH_US, 5, [0, 2, 4, 6], **{"Collective name": "send", "Dst Rank": peer, **more})
    site.load(save(site.folder / "t.json", trace([send], rank=0)))
    assert site.value("SELECT peer FROM collectives") == expected
