//! The rows that notes stand for.

use gputrace_schema::{CodeObjectRow, DeviceRow, GapRow, GroupRow};

use super::Translator;
use super::operations::comm_name;
use crate::loss::Source;
use crate::ring::note::Note;
use crate::ship::seal::gap;

impl Translator<'_> {
    pub(super) fn note(&mut self, source: Source, time_ns: i64, json: &str) {
        let source = source.as_str();
        let Ok(note) = serde_json::from_str(json) else {
            return self.rows.push(&gap(
                time_ns,
                source,
                "dropped",
                Some(1),
                "A note in the ring could not be read.",
            ));
        };
        self.facts.is_on_nvidia |= matches!(&note, Note::Device(device) if device.vendor == "nvidia");
        match note {
            Note::Version { library, version } => drop(self.facts.versions.insert(library, version)),
            // Those that follow the first are usually its effects.
            Note::Raised(error) => {
                self.facts
                    .raised
                    .get_or_insert(super::Raised { error, time_ns, steps_since: 0 })
                    .steps_since = 0;
            }
            Note::Buffering => drop(self.facts.buffering_sources.insert(source.into())),
            Note::Unavailable(why) => self.rows.push(&gap(time_ns, source, "unavailable", None, &why)),
            Note::Paused { why, duration_ns } => {
                let began_ns = time_ns.saturating_sub(duration_ns.unwrap_or(0));
                self.rows.push(&GapRow { duration_ns, ..gap(began_ns, source, "paused", None, &why) })
            }
            // These were read ahead of the other records.
            Note::Pausing(_) => {}
            Note::Device(device) => self.rows.push(&DeviceRow {
                time_ns,
                device: device.index,
                physical_device: device.physical,
                vendor: Some(&device.vendor),
                name: device.name.as_deref(),
                uuid: device.uuid.as_deref(),
                memory_bytes: device.memory_bytes,
                architecture: device.architecture.as_deref(),
                compute_units: device.compute_units,
                pci_bus_id: device.pci_bus_id.as_deref(),
                attrs: None,
            }),
            Note::Group(group) => self.rows.push(&GroupRow {
                time_ns,
                comm: &comm_name(group.comm),
                name: group.name.as_deref(),
                size: Some(group.size),
                group_rank: Some(group.group_rank),
                members: group.members.as_deref(),
                backend: group.backend.as_deref().or(Some(source)),
                attrs: None,
            }),
            Note::Code(code) => self.rows.push(&CodeObjectRow {
                time_ns,
                duration_ns: code.duration_ns,
                action: if code.is_load { "load" } else { "unload" },
                sha256: &code.sha256,
                kind: &code.kind,
                arch: code.arch.as_deref(),
                bytes: code.bytes,
                module: code.module,
                source: &code.source,
                device_arch: code.device_arch.as_deref(),
                cubin_archs: code.cubin_archs.as_deref(),
                step: code.step,
                attrs: None,
            }),
        }
    }
}
