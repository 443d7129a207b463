//! The JSON that `gputrace export` writes, which holds many ranks. Times go back onto each one's own clock.

use std::collections::BTreeMap;

use gputrace_schema::{CallRow, CollectiveRow, CopyRow, KernelRow, RangeRow, flags};

use super::event::Event;
use crate::json::{Node, Stream};
use crate::recording::cut;
use crate::{Format, Recording, Result, check_processes};

struct Process {
    recording: Recording,
    /// From the file's times to its own.
    shift_ns: i64,
    skipped: u64,
}

/// By `pid`.
pub struct Merged(BTreeMap<i64, Process>);

impl Merged {
    /// `None` if the header lists no process, and so is another tool's.
    pub fn of(header: Node<'_>) -> Result<Option<Self>> {
        check_processes(header.get("processes").items().count())?;
        let base_ns: i64 = header.get("base_ns").int().unwrap_or(0);
        let process = |listed: Node<'_>| {
            let mut recording = Recording::new(Format::Chrome);
            recording.lists_collectives = true;
            let facts = &mut recording.facts;
            facts.rank = listed.get("rank").int().filter(|&rank| rank >= 0).map(|rank| (rank, "export"));
            facts.world_size = header.get("world_size").int().filter(|&size| size > 0);
            facts.host = listed.get("host").text().map(Into::into);
            let shift_ns = base_ns.saturating_add(listed.get("clock_offset_ns").int().unwrap_or(0));
            Some((listed.get("pid").int()?, Process { recording, shift_ns, skipped: 0 }))
        };
        let processes: BTreeMap<_, _> = header.get("processes").items().filter_map(process).collect();
        Ok((!processes.is_empty()).then_some(Self(processes)))
    }

    pub fn read_events(&mut self, json: &mut Stream<'_>) -> Result<()> {
        let mut strays = 0;
        json.for_each(|node| {
            let event = Event::of(node);
            match event.pid.int::<i64>().and_then(|pid| self.0.get_mut(&pid)) {
                _ if matches!(event.phase, b"M" | b"s" | b"f") || event.is_empty => {}
                Some(process) if event.phase == b"X" => process.add(&event)?,
                Some(process) => process.skipped += 1,
                None => strays += 1,
            }
            Ok(())
        })?;
        if let Some(first) = self.0.values_mut().next().filter(|_| strays > 0) {
            let detail = format!("skipped {strays} of its records, whose process its header does not list");
            first.recording.gap("dropped", Some(strays), detail);
        }
        Ok(())
    }

    pub fn finish(self) -> Vec<Recording> {
        let skipped: u64 = self.0.values().map(|process| process.skipped).sum();
        let mut recordings = Vec::from_iter(self.0.into_values().map(|process| process.recording));
        if skipped > 0 {
            recordings[0].note(format!("skipped {skipped} counters, gaps and open spans"));
        }
        recordings
    }
}

impl Process {
    fn add(&mut self, event: &Event<'_>) -> Result<()> {
        let (args, name, recording) = (event.args, &*event.name, &mut self.recording);
        let flags = args.get("flags").int::<i32>().unwrap_or(0)
            & (flags::UNTIMED | flags::UNFINISHED | flags::CAPTURED);
        let start_ns = event.start_ns.map(|start_ns| start_ns.saturating_add(self.shift_ns));
        let duration_ns = event.duration_ns.filter(|_| flags & flags::NO_USABLE_TIME == 0);
        let [step, thread, stream, correlation, bytes, graph, operator] =
            ["step", "thread", "stream", "correlation", "bytes", "graph id", "External id"]
                .map(|key| args.get(key).int::<i64>());
        let device = args.get("device").int().filter(|&device| device >= 0);
        let text = |key| args.get(key).text();
        match &*event.category {
            "kernel" => recording.kernel(
                KernelRow {
                    start_ns,
                    duration_ns,
                    name,
                    device,
                    stream,
                    correlation,
                    graph,
                    step,
                    flags,
                    ..event.shaped_kernel()
                },
                None,
            ),
            "gpu_memcpy" | "gpu_memset" => {
                let (kind, peer_device, attrs) = (cut(name), args.get("toDevice").int(), None);
                recording.copy(CopyRow {
                    start_ns,
                    duration_ns,
                    kind,
                    bytes,
                    device,
                    peer_device,
                    stream,
                    correlation,
                    graph,
                    step,
                    flags,
                    attrs,
                })
            }
            "cuda_runtime" => {
                let call = CallRow {
                    start_ns,
                    duration_ns,
                    name,
                    thread,
                    correlation,
                    step,
                    flags,
                    ..CallRow::default()
                };
                recording.call(CallRow { result: args.get("result").int(), op: operator, ..call })
            }
            "cpu_op" | "python_function" | "user_annotation" => {
                let [kind, source, domain] = ["kind", "source", "domain"].map(text);
                let (kind, source, domain) =
                    (kind.as_deref().map_or("user", cut), source.as_deref().map(cut), domain.as_deref());
                let (correlation, attrs) = (operator, None);
                recording.range(RangeRow {
                    start_ns,
                    duration_ns,
                    name,
                    kind,
                    thread,
                    source,
                    domain,
                    correlation,
                    step,
                    flags,
                    attrs,
                })
            }
            "collective" => {
                let [comm, dtype, backend, timing] = ["comm", "dtype", "backend", "timing"].map(text);
                let [comm, dtype, backend] = [&comm, &dtype, &backend].map(Option::as_deref);
                let timing = if timing.as_deref() == Some("device") { "device" } else { "host" };
                let (op, seq, peer, attrs) = (name, args.get("seq").int(), args.get("peer").int(), None);
                recording.collective(CollectiveRow {
                    start_ns,
                    duration_ns,
                    op,
                    comm,
                    seq,
                    peer,
                    bytes,
                    dtype,
                    timing,
                    backend,
                    thread,
                    device,
                    stream,
                    correlation,
                    step,
                    flags,
                    attrs,
                })
            }
            "step" => {
                recording.step(step, start_ns, duration_ns);
                Ok(())
            }
            _ => {
                self.skipped += 1;
                Ok(())
            }
        }
    }
}
