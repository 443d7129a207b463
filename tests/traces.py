"""Makes small files in other tools' formats."""

import json
import sqlite3

import pyarrow

EPOCH_US = 1_750_000_000_000_000


def event(category, name, start_us, duration_us, tid=7, **args):
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "pid": 0,
        "tid": tid,
        "ts": start_us,
        "dur": duration_us,
        "args": args,
    }


def kernel(name, start_us, duration_us, stream=7, **args):
    return event("kernel", name, start_us, duration_us, stream, **{"device": 0, "stream": stream, **args})


def all_reduce(start_us, duration_us, members, **changes):
    args = {
        "Collective name": "allreduce",
        "In msg nelems": 250_000,
        "Out msg nelems": 250_000,
        "dtype": "Float",
        "Process Group Name": "0",
        "Process Group Ranks": str(list(members)),
    }
    return kernel("ncclDevKernel_AllReduce_Sum_f32_RING_LL", start_us, duration_us, 20, **{**args, **changes})


def trace(events, rank=None, world_size=None, **header):
    distribution = {} if rank is None else {"distributedInfo": {"rank": rank, "world_size": world_size}}
    return {"schemaVersion": 1, **distribution, "traceEvents": events, **header}


def save(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))
    return path


def data_parallel(folder, compute_us, ranks=4, steps=20, skew_us=lambda rank: 0, marked=True, change=None):
    """Each step is `compute_us(rank, step)` of one kernel, then an all-reduce of 1 MB that takes 1 ms."""
    events, now = [[] for _ in range(ranks)], EPOCH_US
    for step in range(steps):
        end = now + max(compute_us(rank, step) for rank in range(ranks)) + 1000
        for rank, own in enumerate(events):
            start, arrival = now + skew_us(rank), compute_us(rank, step)
            own += [event("user_annotation", f"ProfilerStep#{step}", start, end - now)] * marked
            own += [
                kernel("gemm", start, arrival),
                all_reduce(start + arrival, end - now - arrival, range(ranks), Seq=step),
            ]
            if change:
                change(rank, step, own)
        now = end
    for rank, own in enumerate(events):
        save(folder / f"{rank}.json", trace(own, rank, ranks, host_name=f"gpu{rank:02}"))
    return folder


def forget_kernels(store):
    """Leaves what an agent without CUPTI records."""
    for path in store.glob("_gputrace/commits/*/*.json"):
        compression = None if path.read_bytes().startswith(b"{") else "zstd"
        commit = json.loads(pyarrow.input_stream(path, compression=compression).read())
        commit["files"] = [file for file in commit["files"] if file["table"] not in ("kernels", "copies", "summaries")]
        path.write_text(json.dumps(commit))


def dump(groups, *entries):
    """A Flight Recorder dump. An entry is its group, number, name and whether it finished, and any other fields."""
    config = {name: {"name": name, "desc": "", "ranks": str(members)} for name, members in groups.items()}
    described = [
        {
            "process_group": (group, ""),
            "collective_seq_id": seq,
            "profiling_name": name,
            "time_created_ns": EPOCH_US * 1000 + index,
            "input_sizes": [[8]],
            "output_sizes": [[8]],
            "input_dtypes": ["Float"],
            "state": "completed" if finished else "scheduled",
            "retired": finished,
            **dict(*fields),
        }
        for index, (group, seq, name, finished, *fields) in enumerate(entries)
    ]
    return {"version": "2.10", "pg_config": config, "entries": described}


def database(path, **tables):
    """Each table is a list of rows, as dictionaries."""
    connection = sqlite3.connect(path)
    for name, rows in tables.items():
        connection.execute(f"CREATE TABLE {name} ({', '.join(f'[{column}]' for column in rows[0])})")
        connection.executemany(
            f"INSERT INTO {name} VALUES ({', '.join('?' * len(rows[0]))})", [[*r.values()] for r in rows]
        )
    connection.commit()
    connection.close()
    return path
