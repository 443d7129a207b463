//! Every table. The comments here are the table reference: `docs/tables.md` is generated from them.
//!
//! A released table's columns are frozen, since one added column breaks DuckDB and Polars on old
//! files. Later fields go into `attrs` or a new table, so some columns have no source yet.

impl CaptureRow<'_> {
    pub const FULL: &'static str = "full";
}

crate::declare::tables! {
    /// A revision of a process's identity or state. The highest `revision` is the current one.
    Processes, "processes", ProcessRow<'a> {
        /// When this revision was made.
        time_ns: i64,
        /// Counts up within the process.
        revision: i32,
        /// When the process started.
        started_ns: Option<i64>,
        /// The host name.
        host: Option<&'a str>,
        /// The Kubernetes or Slurm node, else the host name.
        node: Option<&'a str>,
        /// The Kubernetes pod.
        pod: Option<&'a str>,
        /// The Kubernetes namespace.
        namespace: Option<&'a str>,
        /// The user's name, else their number.
        user: Option<&'a str>,
        /// `GPUTRACE_LABELS`, as a JSON object.
        labels: Option<&'a str>,
        /// The process id.
        pid: Option<i32>,
        /// The parent's process id.
        parent_pid: Option<i32>,
        /// The rank within its node.
        local_rank: Option<i32>,
        /// The number of ranks.
        world_size: Option<i32>,
        /// The node's index in the job.
        node_rank: Option<i32>,
        /// What gave the rank, such as `torchrun`, `slurm` or, in an import, `file_name`.
        source: Option<&'a str>,
        /// `rank`, or `helper` for a launcher or a rank's worker. Null where nothing tells.
        role: Option<&'a str>,
        /// The command line, with secrets masked.
        command: Option<&'a str>,
        /// Library versions, as a JSON object.
        versions: Option<&'a str>,
        /// The launcher and device variables that were set, as a JSON object.
        environment: Option<&'a str>,
        /// `running`, `exited`, or `lost` if it ended with no goodbye (a signal, `_exit` or `exec`). An
        /// import is `exited`, with no status.
        state: &'a str,
        /// The exit status.
        exit_code: Option<i32>,
        /// The signal that ended it, where its parent ran under the agent or was `gputrace run`.
        signal: Option<i32>,
    }

    /// A device as one process sees it.
    Devices, "devices", DeviceRow<'a> {
        /// When it was seen.
        time_ns: i64,
        /// The index within the process, as other tables use it.
        device: i32,
        /// The index on the host, as the vendor's own tools show it. For a MIG device, its GPU's.
        physical_device: Option<i32>,
        /// `nvidia`, `amd` or `ascend`.
        vendor: Option<&'a str>,
        /// The model.
        name: Option<&'a str>,
        /// As `nvidia-smi -L` prints it.
        uuid: Option<&'a str>,
        /// Total memory.
        memory_bytes: Option<i64>,
        /// Such as `sm_90`.
        architecture: Option<&'a str>,
        /// Multiprocessors.
        compute_units: Option<i32>,
        /// Such as `0000:3B:00.0`.
        pci_bus_id: Option<&'a str>,
    }

    /// A kernel's run on a device, or a graph's replay.
    Kernels, "kernels", KernelRow<'a> {
        /// Null if the vendor gave no time.
        start_ns: Option<i64>,
        /// Null if it was not timed or never ended.
        duration_ns: Option<i64>,
        /// Demangled. A graph's replay is `(graph)`, and has no shape.
        name: &'a str,
        /// `compute` or `communication`.
        category: &'a str,
        /// The index within the process.
        device: Option<i32>,
        /// The vendor's stream id.
        stream: Option<i64>,
        /// The launching row of `calls`, within the process.
        correlation: Option<i64>,
        /// Blocks in x.
        grid_x: Option<i32>,
        /// Blocks in y.
        grid_y: Option<i32>,
        /// Blocks in z.
        grid_z: Option<i32>,
        /// Threads a block in x.
        block_x: Option<i32>,
        /// Threads a block in y.
        block_y: Option<i32>,
        /// Threads a block in z.
        block_z: Option<i32>,
        /// Registers a thread.
        registers: Option<i32>,
        /// Static and dynamic shared memory a block.
        shared_bytes: Option<i32>,
        /// The graph that it ran in.
        graph: Option<i64>,
        /// Under `+code`, the `sha256` in `code_objects` of the code that it ran from.
        code: Option<&'a str>,
        /// The step that launched it.
        step: Option<i64>,
        /// See [flags](#flags).
        flags: i32,
    }

    /// A device copy or fill.
    Copies, "copies", CopyRow<'a> {
        /// Null if the vendor gave no time.
        start_ns: Option<i64>,
        /// Null if it was not timed or never ended.
        duration_ns: Option<i64>,
        /// `host_to_device`, `device_to_host`, `device_to_device`, `host_to_host`, `peer`, `fill` or
        /// `unknown`.
        kind: &'a str,
        /// The size.
        bytes: Option<i64>,
        /// The index within the process.
        device: Option<i32>,
        /// The other device of a `peer` copy.
        peer_device: Option<i32>,
        /// The vendor's stream id.
        stream: Option<i64>,
        /// The issuing row of `calls`, within the process.
        correlation: Option<i64>,
        /// The graph that it ran in.
        graph: Option<i64>,
        /// The step that issued it.
        step: Option<i64>,
        /// See [flags](#flags).
        flags: i32,
    }

    /// A call into a vendor's runtime or driver.
    Calls, "calls", CallRow<'a> {
        /// Null if the vendor gave no time.
        start_ns: Option<i64>,
        /// Null if it was not timed or never returned.
        duration_ns: Option<i64>,
        /// The function, without its version suffix.
        name: &'a str,
        /// The kernel's thread id.
        thread: Option<i64>,
        /// Unique within the process.
        correlation: Option<i64>,
        /// The vendor's result code; 0 is success.
        result: Option<i32>,
        /// The kernel that it launched. Null for a graph.
        kernel: Option<&'a str>,
        /// An interposed launch's grid, block and dynamic shared bytes, as in `grid=8,1,1 block=128,1,1 shared=0`.
        shape: Option<&'a str>,
        /// The device that it addressed. No source fills it yet.
        device: Option<i32>,
        /// The handle of an interposed launch's stream. It is not the id in `kernels`.
        stream: Option<i64>,
        /// Under `+stacks`, a launch's stack.
        stack: Option<i64>,
        /// Under `+ops`, the `correlation` in `ranges` of the innermost operator around a launch.
        op: Option<i64>,
        /// The step in which it began.
        step: Option<i64>,
        /// See [flags](#flags).
        flags: i32,
    }

    /// A finished span, or a mark, on the host. Spans that never ended are in `pending`.
    Ranges, "ranges", RangeRow<'a> {
        /// When it began.
        start_ns: Option<i64>,
        /// 0 for a mark.
        duration_ns: Option<i64>,
        /// As the program gave it.
        name: &'a str,
        /// `user`, `mark`, `data` (waiting for a data loader), `optimizer`, `gc`, `compile`, `checkpoint` or
        /// `op` (an operator). Imports also have `python` (a function).
        kind: &'a str,
        /// The kernel's id of the thread that began it.
        thread: Option<i64>,
        /// `nvtx`, `pytorch`, `python`, `api`, `roctx`, `mstx`, `atb` or, from any other trace, `chrome`.
        source: Option<&'a str>,
        /// The NVTX or MSTX domain; null for the default one.
        domain: Option<&'a str>,
        /// An operator's id.
        correlation: Option<i64>,
        /// The step in which it began.
        step: Option<i64>,
        /// See [flags](#flags).
        flags: i32,
    }

    /// One rank's part in one operation, written once, when it or its process ends.
    Collectives, "collectives", CollectiveRow<'a> {
        /// When it began. One that the device never finished has the time of its enqueueing.
        start_ns: Option<i64>,
        /// Null if it never ended.
        duration_ns: Option<i64>,
        /// `all_reduce`, `all_gather`, `broadcast`, `barrier`, `send`, `recv` and so on.
        op: &'a str,
        /// The communicator, equal on all members. It and the next four are null where only a framework's range showed it.
        comm: Option<&'a str>,
        /// The order of issue within `comm`. Sends and receives count by themselves, for each peer and
        /// direction; in imports they have none.
        seq: Option<i64>,
        /// The other end of a send or receive, as a rank of the job. Outside the world communicator NCCL gives
        /// only its `group_rank`, which is `group_peer` in `attrs`, and the view looks that up.
        peer: Option<i32>,
        /// The larger of the input and the output.
        bytes: Option<i64>,
        /// The element type, such as `bfloat16`.
        dtype: Option<&'a str>,
        /// `host` or `device`. Under `host`, a Gloo row covers the wait for peers and an NCCL row only
        /// the enqueueing.
        timing: &'a str,
        /// Such as `gloo` or `nccl`.
        backend: Option<&'a str>,
        /// The kernel's id of the thread that began it.
        thread: Option<i64>,
        /// The index within the process, in imports with `device` timing.
        device: Option<i32>,
        /// The vendor's stream id, likewise.
        stream: Option<i64>,
        /// The launching row of `calls`, likewise.
        correlation: Option<i64>,
        /// The step in which it began.
        step: Option<i64>,
        /// See [flags](#flags).
        flags: i32,
    }

    /// A rank's place in a communicator.
    Groups, "groups", GroupRow<'a> {
        /// When it was seen.
        time_ns: i64,
        /// As in `collectives`.
        comm: &'a str,
        /// The framework's description, such as `TENSOR_MODEL_PARALLEL_GROUP`.
        name: Option<&'a str>,
        /// The number of members.
        size: Option<i32>,
        /// This rank's index among them.
        group_rank: Option<i32>,
        /// Their ranks in the job, in the group's order, as in `0-3,8`. Null from NCCL, RCCL and HCCL.
        members: Option<&'a str>,
        /// Such as `gloo` or `nccl`.
        backend: Option<&'a str>,
    }

    /// An allocator's event.
    Memory, "memory", MemoryRow<'a> {
        /// When it happened.
        time_ns: i64,
        /// `alloc`, `free` or `oom`. Of virtual memory: `reserve` and `unreserve` for addresses, `create` and
        /// `release` for what backs them, `map` and `unmap`. Also `register` and `unregister` for pinning, and
        /// `create_pool`, `trim_pool` and `destroy_pool`. `label` gives a live block another owner.
        action: &'a str,
        /// A driver's: `cuda`, `hip` or `ascend`, alone or with `_pool` or `_virtual`. A framework's: `pytorch`,
        /// `pytorch_workspace`, `mindspore`, `atb` or, for any other MSTX pool, `mstx`. Imports also have `hsa`.
        allocator: &'a str,
        /// `device`, `host` or `managed`.
        space: Option<&'a str>,
        /// The index within the process.
        device: Option<i32>,
        /// The block's address, as a signed number. For `create`, `release` and pools, the handle.
        address: Option<i64>,
        /// The block's size, or the size that was refused. Never negative.
        bytes: Option<i64>,
        /// What the allocator had handed out on that device afterwards.
        allocated_bytes: Option<i64>,
        /// What a caching allocator held from the driver afterwards.
        reserved_bytes: Option<i64>,
        /// What the block is for: see [owners](memory.md#owners).
        owner: Option<&'a str>,
        /// Where the block was allocated, under `+stacks` and in sampled steps.
        stack: Option<i64>,
        /// The kernel's thread id.
        thread: Option<i64>,
        /// The handle of the stream that ordered it.
        stream: Option<i64>,
        /// The row of `calls`, within the process.
        correlation: Option<i64>,
        /// The step in which it happened.
        step: Option<i64>,
        /// See [flags](#flags).
        flags: i32,
    }

    /// A finished step of one rank.
    Steps, "steps", StepRow<'a> {
        /// When it began.
        start_ns: i64,
        /// Its length on the host.
        duration_ns: i64,
        /// `explicit`, `optimizer` or `engine`.
        source: &'a str,
        /// Such as `prefill`, `decode` or `mixed`.
        phase: Option<&'a str>,
        /// The requests or samples in it.
        batch_size: Option<i64>,
        /// The tokens that it processed.
        tokens: Option<i64>,
        /// The step's number, from 0. Imports keep their own.
        step: i64,
        /// See [flags](#flags).
        flags: i32,
    }

    /// One name's totals over a window of 5 to 10 s.
    Summaries, "summaries", SummaryRow<'a> {
        /// When the window opened.
        start_ns: i64,
        /// The window's length.
        duration_ns: i64,
        /// `kernel`, `copy`, `call`, `range`, `data`, `optimizer`, `gc`, `compile`, `checkpoint`, `collective`
        /// or `device`. Operators are under `range`.
        kind: &'a str,
        /// The kernel, copy kind, function, range or operation; `(other)` past 512 names a window. A number
        /// in a range's name is `N`, as in `step N`. For
        /// `device`: the time covered by `compute` kernels, by `communication` kernels, by any `kernel`,
        /// or by any kernel or copy (`busy`).
        name: &'a str,
        /// The index within the process, for work on a device.
        device: Option<i32>,
        /// The communicator, where it is known.
        comm: Option<&'a str>,
        /// The first step that finished in the window.
        first_step: Option<i64>,
        /// The last step that finished in the window.
        last_step: Option<i64>,
        /// Events, including those with no usable time. Null for `device`.
        count: Option<i64>,
        /// The exact sum of the usable durations.
        total_ns: Option<i64>,
        /// The shortest.
        min_ns: Option<i64>,
        /// The median, within 7%.
        p50_ns: Option<i64>,
        /// The 90th percentile, within 7%.
        p90_ns: Option<i64>,
        /// The 99th percentile, within 7%.
        p99_ns: Option<i64>,
        /// The longest.
        max_ns: Option<i64>,
        /// The sum of sizes, where known.
        bytes: Option<i64>,
    }

    /// An order that a process carried out, or a stretch for which it sent per-event rows: see [captures](capture.md).
    Captures, "captures", CaptureRow<'a> {
        /// When it began to.
        time_ns: i64,
        /// Equal on all ranks that got the order. Null for what a process did by itself.
        id: Option<i64>,
        /// `warm_up`, `routine`, `stall`, `oom`, `death`, `finding`, `request` or `end`. `full` is a time outside summary
        /// mode, and a process that has no such row was never in that mode.
        reason: &'a str,
        /// From when it sent the rows. An event belongs where it ends.
        start_ns: Option<i64>,
        /// Until when. Null is until the process's end, or until a later `full` row with the same start says.
        end_ns: Option<i64>,
        /// For a window of steps, the first.
        first_step: Option<i64>,
        /// The last.
        last_step: Option<i64>,
    }

    /// A sign of life, every 2 s and at the end.
    Heartbeats, "heartbeats", HeartbeatRow<'a> {
        /// The host's wall clock.
        time_ns: i64,
        /// The host's monotonic clock at that moment.
        monotonic_ns: Option<i64>,
        /// When the latest event ended.
        progress_ns: Option<i64>,
        /// Whether nothing has ended for `GPUTRACE_STALL`, and any wait for peers or the device has lasted as long.
        stalled: Option<bool>,
        /// Events recorded so far.
        events: Option<i64>,
        /// Spans open now.
        open: Option<i32>,
        /// The step under way.
        step: Option<i64>,
    }

    /// A span that was open at a heartbeat: at most 128, collectives first, then the oldest.
    Pending, "pending", PendingRow<'a> {
        /// The heartbeat's `time_ns`.
        time_ns: i64,
        /// When the span began.
        start_ns: Option<i64>,
        /// `collective`, `call` (a wait for the device), or a `kind` of `ranges`.
        kind: &'a str,
        /// The range's or call's name, or the collective's `op`.
        name: &'a str,
        /// The kernel's id of the thread that began it.
        thread: Option<i64>,
        /// The operation, for a collective.
        op: Option<&'a str>,
        /// As in `collectives`.
        comm: Option<&'a str>,
        /// As in `collectives`.
        seq: Option<i64>,
        /// As in `collectives`.
        peer: Option<i32>,
        /// As in `collectives`.
        bytes: Option<i64>,
        /// As in `collectives`.
        dtype: Option<&'a str>,
        /// As in `collectives`.
        device: Option<i32>,
        /// As in `collectives`.
        stream: Option<i64>,
        /// As in `collectives`.
        correlation: Option<i64>,
        /// The step in which it began.
        step: Option<i64>,
        /// See [flags](#flags).
        flags: i32,
    }

    /// A gauge's or counter's reading: see [the list of metrics](nvidia.md#metrics).
    Metrics, "metrics", MetricRow<'a> {
        /// When it was read.
        time_ns: i64,
        /// The index within the process. Null for the process's and the host's own.
        device: Option<i32>,
        /// A network interface or InfiniBand port, such as `eth0` or `mlx5_0:1`.
        link: Option<&'a str>,
        /// What was read. It ends in its unit, where it has one.
        name: &'a str,
        /// The reading.
        value: i64,
        /// The step under way.
        step: Option<i64>,
    }

    /// Device code that was loaded or unloaded, under `+code`.
    CodeObjects, "code_objects", CodeObjectRow<'a> {
        /// When the call returned.
        time_ns: i64,
        /// How long the call took, compiling included. Null for code that no load call showed.
        duration_ns: Option<i64>,
        /// `load` or `unload`.
        action: &'a str,
        /// The code is in the store as `objects/<sha256>`, with the extension of its kind.
        sha256: &'a str,
        /// `cubin`, `ptx`, `amdgpu`, `bitcode`, `spirv` or `ascend`.
        kind: &'a str,
        /// What it was built for, such as `sm_90a`.
        arch: Option<&'a str>,
        /// Its size.
        bytes: i64,
        /// The handle or id that ties an unload to its load.
        module: i64,
        /// `driver` for a load call or a registration. Else the profiling library that alone showed it, such as `cupti`.
        source: &'a str,
        /// The device's architecture, for which the driver chose it.
        device_arch: Option<&'a str>,
        /// The architectures of the cubins that came with it, as in `sm_80,sm_86`.
        cubin_archs: Option<&'a str>,
        /// The step in which it happened.
        step: Option<i64>,
    }

    /// A thread's Python or native stack at a moment: see [stacks](stacks.md).
    Samples, "samples", SampleRow<'a> {
        /// When it was taken.
        time_ns: i64,
        /// The kernel's thread id. Before Python 3.11, only the main thread's is known.
        thread: Option<i64>,
        /// Whether it is the process's main thread.
        is_main: bool,
        /// `python` or `native`.
        language: &'a str,
        /// As in `stacks`.
        stack: i64,
        /// `stall` or `request`.
        reason: &'a str,
        /// The step under way.
        step: Option<i64>,
        /// See [flags](#flags).
        flags: i32,
    }

    /// One frame of a stack, written when a process first has that stack.
    Stacks, "stacks", StackRow<'a> {
        /// When that was.
        time_ns: i64,
        /// A hash of its frames, and so equal on ranks that are in the same place.
        stack: i64,
        /// 0 for the innermost.
        depth: i32,
        /// `python` or `native`.
        language: &'a str,
        /// The function's name.
        function: Option<&'a str>,
        /// The path of the source file, or of a native frame's library.
        file: Option<&'a str>,
        /// From 1. Null for a native frame.
        line: Option<i32>,
        /// A native frame's address in `file`, as `addr2line` takes it.
        address: Option<i64>,
    }

    /// The live blocks of one owner and stack, in one allocator at a moment: see [memory](memory.md#snapshots).
    Snapshots, "snapshots", SnapshotRow<'a> {
        /// When it was taken. The rows of one snapshot have the same.
        time_ns: i64,
        /// `step`, `oom`, `request` or `exit`.
        reason: &'a str,
        /// As in `memory`.
        allocator: &'a str,
        /// As in `memory`.
        space: Option<&'a str>,
        /// As in `memory`.
        device: Option<i32>,
        /// As in `memory`. `(other)` stands for all past the 512 largest.
        owner: Option<&'a str>,
        /// As in `memory`.
        stack: Option<i64>,
        /// The size of these blocks.
        bytes: i64,
        /// Their number.
        blocks: i64,
        /// This owner's and stack's part of `peak_bytes`.
        bytes_at_peak: i64,
        /// All that the allocator had handed out. From here on, its rows in a snapshot are alike.
        allocated_bytes: i64,
        /// The most that it had handed out since the snapshot before.
        peak_bytes: i64,
        /// What a caching allocator held from the driver.
        reserved_bytes: Option<i64>,
        /// Frees so far of blocks that were not seen to be allocated.
        unmatched_frees: i64,
        /// The size that this allocator refused.
        failed_bytes: Option<i64>,
        /// Where that was asked for.
        failed_stack: Option<i64>,
        /// The device's or host's free memory then.
        free_bytes: Option<i64>,
        /// Its total memory. For a device it is given only beside `free_bytes`.
        total_bytes: Option<i64>,
        /// The step under way, or for `step` the one that has just ended.
        step: Option<i64>,
    }

    /// Something that was not recorded, or was recorded and lost.
    Gaps, "gaps", GapRow<'a> {
        /// When it was noticed.
        time_ns: i64,
        /// How long it lasted, for a pause that has ended.
        duration_ns: Option<i64>,
        /// The part that missed it: see [the list of gaps](delivery.md#gaps).
        source: &'a str,
        /// Such as `dropped`, `unavailable`, `paused`, `untimed` or `truncated`.
        reason: &'a str,
        /// Events or rows. Null where they cannot be counted.
        count: Option<i64>,
        /// The cause, in a sentence.
        detail: Option<&'a str>,
    }

    /// A fault that [the watcher](watching.md) found. `process` and `rank` are the first culprit's, else nil and null.
    Findings, "findings", FindingRow<'a> {
        /// When it was found, by the server's clock.
        time_ns: i64,
        /// A UUID. The log and the webhook have the same.
        id: &'a str,
        /// As in [a report](report.md), like the columns below: `hang`, `crash`, `straggler` and so on.
        kind: &'a str,
        /// Such as `never_arrived` or `compute`.
        cause: &'a str,
        /// The culprits, as in `0-3,8`. Null if no rank is accused.
        ranks: Option<&'a str>,
        /// Their nodes, as a JSON list.
        nodes: &'a str,
        /// Their devices, as a JSON list.
        device_uuids: &'a str,
        /// The same by culprit, as a JSON list of objects with `process`, `rank`, `node` and `device_uuids`.
        culprits: &'a str,
        /// When the fault began.
        since_ns: Option<i64>,
        /// The job's time that it had cost when it was found.
        lost_ns: Option<i64>,
        /// What is wrong, in a sentence or two.
        summary: &'a str,
        /// What to do.
        action: &'a str,
        /// SQL for DuckDB that shows the rows behind it.
        query: Option<&'a str>,
        /// A JSON object whose fields depend on the kind.
        evidence: Option<&'a str>,
        /// The last step that any rank had finished.
        step: Option<i64>,
    }
}
