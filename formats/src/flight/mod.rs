//! PyTorch's Flight Recorder: one rank's last collectives, and which of them had not finished.

mod entry;
mod pickle;

use std::collections::BTreeMap;

use entry::{Entry, integer, is_users_file, text};
use gputrace_schema::{CollectiveRow, classify, flags};
use pickle::Pickle;
use serde_json::Value;

use crate::json::Stream;
use crate::{Error, Format, Recording, Result};

pub const KEYS: [&str; 4] = ["entries", "pg_config", "pg_status", "nccl_version"];
pub const MAX_PICKLE_BYTES: u64 = 256 << 20;
const MAX_ENTRIES: usize = 1 << 20;
const MAX_FIELDS: usize = 64;
const MAX_FRAMES: usize = 256;
/// What one entry, and all of them, may take once their shared parts are written out.
const MAX_ENTRY_BYTES: usize = 16 << 20;
const MAX_EXPANDED_BYTES: usize = 2 << 30;

#[derive(Default)]
pub struct Dump {
    entries: Vec<Entry>,
    unreadable: i64,
    /// The other keys.
    header: BTreeMap<String, Value>,
}

pub fn from_pickle(bytes: &[u8]) -> Result<Recording> {
    let (pickle, mut dump, mut left) = (Pickle::read(bytes)?, Dump::default(), MAX_EXPANDED_BYTES);
    let mut expand = |item: pickle::Item<'_>| {
        let granted = left.min(MAX_ENTRY_BYTES);
        let mut room = granted;
        let value = item.to_value(0, &mut room);
        left -= granted - room;
        value
    };
    for (key, item) in pickle.root().into_iter().flat_map(pickle::Item::fields) {
        match key.as_str() {
            "entries" => {
                for entry in item.items() {
                    // Of a stack, which may be long and shared by all entries, one frame is wanted.
                    let is_users =
                        |frame: &pickle::Item<'_>| frame.text_of("filename").is_some_and(is_users_file);
                    let field = |(key, value): (String, pickle::Item<'_>)| match key.as_str() {
                        "frames" => Ok((
                            key,
                            value
                                .items()
                                .take(MAX_FRAMES)
                                .find(is_users)
                                .map(&mut expand)
                                .into_iter()
                                .collect::<Result<_>>()?,
                        )),
                        _ => Ok((key, expand(value)?)),
                    };
                    dump.add(&entry.fields().take(MAX_FIELDS).map(field).collect::<Result<_>>()?)?;
                }
            }
            _ if KEYS.contains(&key.as_str()) => drop(dump.header.insert(key, expand(item)?)),
            _ => {}
        }
    }
    match (dump.finish()?, pickle.cut_at) {
        (Some(mut recording), cut_at) => {
            cut_at.inspect(|offset| recording.truncated(&format!("its pickle breaks off at byte {offset}")));
            Ok(recording)
        }
        (None, Some(offset)) => {
            Err(Error::Unreadable(format!("its pickle breaks off at byte {offset}, before any entry")))
        }
        (None, None) => Err(Error::OtherKind("a pickle, but no Flight Recorder dump".into())),
    }
}

impl Dump {
    pub fn read_json(&mut self, key: &str, json: &mut Stream<'_>) -> Result<()> {
        if key == "entries" {
            return json.for_each(|entry| self.add(&entry.to_value()));
        }
        self.header.extend(json.value()?.map(|value| (key.into(), value.to_value())));
        Ok(())
    }

    fn add(&mut self, entry: &Value) -> Result<()> {
        if self.entries.len() >= MAX_ENTRIES {
            return Err(Error::PastLimit(format!("a dump may have at most {MAX_ENTRIES} entries")));
        }
        match Entry::of(entry) {
            Some(entry) => self.entries.push(entry),
            None => self.unreadable += 1,
        }
        Ok(())
    }

    fn table(&self, key: &str) -> impl Iterator<Item = (&String, &Value)> {
        self.header.get(key).and_then(Value::as_object).into_iter().flatten()
    }

    /// The parts of a batch are never updated: the entry that closes the batch has its state.
    fn settle_batches(&mut self) {
        let mut finished = foldhash::HashSet::default();
        for entry in self.entries.iter_mut().rev() {
            let batch = || (entry.comm.clone(), entry.seq, entry.batch);
            match entry.op == "coalesced" {
                true => finished.extend(entry.is_finished.then(batch)),
                false => entry.is_finished = entry.is_finished || finished.contains(&batch()),
            }
        }
    }

    /// `pg_status` goes by this process's own numbers. Entries tell them, and they rise as the names do.
    fn groups_by_id(&self) -> BTreeMap<i64, String> {
        let known: BTreeMap<_, _> =
            self.entries.iter().filter_map(|entry| Some((entry.group_id?, entry.comm.clone()))).collect();
        let numbers = |key| {
            let mut numbers: Vec<i64> =
                self.table(key).map(|(name, _)| name.parse().ok()).collect::<Option<_>>()?;
            numbers.sort_unstable();
            Some(numbers)
        };
        let lists =
            numbers("pg_status").zip(numbers("pg_config")).filter(|(ids, names)| ids.len() == names.len());
        let by_order = lists.map(|(ids, names)| {
            ids.into_iter().zip(names.iter().map(i64::to_string)).collect::<BTreeMap<_, _>>()
        });
        by_order.filter(|guess| known.iter().all(|(id, comm)| guess.get(id) == Some(comm))).unwrap_or(known)
    }

    fn describe_groups(&self, recording: &mut Recording) {
        let facts = &mut recording.facts;
        for (comm, config) in self.table("pg_config").filter(|(comm, _)| !comm.is_empty()) {
            let group = facts.groups.entry(comm.clone()).or_default();
            group.describe(config["desc"].as_str(), None);
            group.list_members(
                &config["ranks"].as_str().map_or_else(|| config["ranks"].to_string(), Into::into),
            );
        }
        for entry in &self.entries {
            let group = facts.groups.entry(entry.comm.clone()).or_default();
            group.describe(entry.description.as_deref(), None);
            group.backend.clone_from(&entry.backend);
            let own = entry.ends.and_then(|(own, _)| group.rank_of(own, None));
            facts.rank = facts.rank.or(own.map(|rank| (rank, "entries")));
        }
        let groups = self.groups_by_id();
        for (id, status) in self.table("pg_status") {
            if let Some(group) = id.parse().ok().and_then(|id| facts.groups.get_mut(groups.get(&id)?)) {
                group.completed = integer(&status["last_completed_collective"]).filter(|&seq| seq >= 0);
            }
        }
        // A lone group may have its members filed under an empty name.
        let unnamed = self
            .table("pg_config")
            .find(|(comm, _)| comm.is_empty())
            .and_then(|(_, config)| config["ranks"].as_str());
        if let Some((members, group)) =
            unnamed.zip(facts.groups.values_mut().next()).filter(|_| self.table("pg_status").count() <= 1)
        {
            group.list_members(members);
        }
        let world = facts.groups.values().find(|group| group.name.as_deref() == Some("default_pg"));
        facts.world_size = world.and_then(|group| Some(group.members.as_ref()?.len() as i32));
        facts
            .versions
            .extend(self.header.get("nccl_version").and_then(text).map(|version| ("nccl".into(), version)));
    }

    /// `None` if it was no dump.
    pub fn finish(mut self) -> Result<Option<Recording>> {
        if self.entries.is_empty() && !self.header.contains_key("pg_config") {
            return Ok(None);
        }
        let mut recording = Recording::new(Format::FlightRecorder);
        self.settle_batches();
        self.describe_groups(&mut recording);
        // A batch of sends and receives is told by its parts.
        for entry in self.entries.iter().filter(|entry| entry.op != "coalesced" || entry.seq.is_some()) {
            let (facts, duration_ns) = (&recording.facts, entry.duration_ns.filter(|_| entry.is_finished));
            let peer = entry
                .ends
                .and_then(|(_, peer)| facts.groups.get(&entry.comm)?.rank_of(peer, facts.world_size));
            recording.collective(CollectiveRow {
                start_ns: entry.created_ns,
                duration_ns,
                op: &entry.op,
                comm: Some(&entry.comm),
                seq: entry.seq,
                peer,
                bytes: entry.bytes,
                dtype: entry.dtype.as_deref(),
                timing: if entry.backend.as_deref().is_some_and(classify::waits_on_the_host) {
                    "host"
                } else {
                    "device"
                },
                backend: entry.backend.as_deref(),
                flags: match duration_ns {
                    Some(_) => 0,
                    None if entry.is_finished => flags::UNTIMED,
                    None => flags::UNFINISHED,
                },
                attrs: entry.attributes().as_deref(),
                ..CollectiveRow::default()
            })?;
        }
        if self.unreadable > 0 {
            let detail =
                format!("skipped {} of its entries, which lack a group, a name or a state", self.unreadable);
            recording.gap("dropped", Some(self.unreadable), detail);
        }
        Ok(Some(recording))
    }
}
