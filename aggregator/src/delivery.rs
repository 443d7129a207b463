//! Checks a request from the network and decodes its rows.

use bytes::Bytes;
use gputrace_proto::{self as proto, PushRequest, REFUSED_BATCH_KEY};
use gputrace_schema::ipc::{Frames, MAX_DECODED_BYTES, Received};
use gputrace_schema::{JobName, Table};
use gputrace_store::{Ending, Member};
use tonic::Status;
use uuid::Uuid;

const MAX_KEY_BYTES: usize = 256;
const MAX_TABLES: usize = 64;
const MAX_COUNT: u64 = i64::MAX as u64;

/// One batch, and its sender as it then was.
#[derive(Clone, Debug)]
pub struct Delivery {
    pub job: JobName,
    pub process: Uuid,
    pub parent: Option<Uuid>,
    /// Its `attempt` is not yet decided.
    pub member: Member,
    pub alive_ns: i64,
    pub seq: u64,
    pub rows_sealed: u64,
    pub ending: Option<Ending>,
    pub urgent: bool,
    pub tables: Vec<(Table, Received)>,
    /// Tables of a newer agent, which this version cannot store.
    pub unknown_tables: Vec<String>,
    /// How many came with it. They are stored before it is.
    pub objects: u64,
    pub trigger: Option<proto::Trigger>,
    pub window_ns: i64,
}

#[cfg(test)]
impl Delivery {
    pub fn example() -> Self {
        Self {
            job: "job".parse().unwrap(),
            process: Uuid::nil(),
            parent: None,
            member: Member::default(),
            alive_ns: 0,
            seq: 1,
            rows_sealed: 0,
            ending: None,
            urgent: false,
            tables: Vec::new(),
            unknown_tables: Vec::new(),
            objects: 0,
            trigger: None,
            window_ns: 0,
        }
    }
}

/// A request whose envelope is sound and whose rows are still compressed.
pub struct Envelope {
    pub delivery: Delivery,
    pub decoded_bytes: usize,
    pub objects: Vec<proto::CodeObject>,
    frames: Vec<(Table, Frames<Bytes>)>,
}

pub fn refuse_batch(seq: u64, cause: impl std::fmt::Display) -> Status {
    let mut status = Status::invalid_argument(format!("batch {seq} refused: {cause}"));
    status.metadata_mut().insert(REFUSED_BATCH_KEY, seq.into());
    status
}

fn check_sender(sender: &proto::Sender) -> Result<(JobName, Uuid), String> {
    let keys = [&sender.host, &sender.coordinator, &sender.launcher, &sender.seat];
    if keys.iter().any(|key| key.len() > MAX_KEY_BYTES) {
        return Err(format!("its host or an attempt key is over {MAX_KEY_BYTES} bytes"));
    }
    if sender.rank.is_some_and(|rank| rank < 0) || sender.world_size.is_some_and(|size| size < 1) {
        return Err("its rank is negative or its world size is under 1".into());
    }
    let job = sender.job.parse().map_err(|error| format!("{error}"))?;
    Ok((job, sender.process.parse().map_err(|_| "its process id is not a UUID")?))
}

impl Envelope {
    pub fn open(request: PushRequest) -> Result<Self, Status> {
        if request.version != proto::VERSION {
            let (theirs, ours) = (request.version, proto::VERSION);
            let cause = format!("protocol version {theirs} is not supported: this aggregator speaks {ours}");
            return Err(Status::failed_precondition(cause));
        }
        let (Some(sender), Some(batch)) = (request.sender, request.batch) else {
            return Err(Status::invalid_argument("a request needs a sender and a batch"));
        };
        let (job, process) = check_sender(&sender)
            .map_err(|cause| Status::invalid_argument(format!("sender refused: {cause}")))?;

        let seq = batch.seq;
        let ending = match batch.ending() {
            proto::Ending::None => None,
            proto::Ending::Exited => Some(Ending::Exited),
            proto::Ending::Lost => Some(Ending::Lost),
        };
        if batch.tables.len() > MAX_TABLES {
            return Err(refuse_batch(seq, format!("it has over {MAX_TABLES} tables")));
        }
        if batch.objects.len() > proto::MAX_OBJECTS {
            return Err(refuse_batch(seq, format!("it has over {} code objects", proto::MAX_OBJECTS)));
        }
        if (seq == 0 && ending.is_none()) || batch.rows_sealed > MAX_COUNT {
            return Err(refuse_batch(
                seq,
                "it is numbered 0 but ends nothing, or its row count is past 2^63",
            ));
        }
        let (mut frames, mut unknown_tables, mut decoded_bytes) = (Vec::new(), Vec::new(), 0);
        for frame in batch.tables {
            let Some(table) = Table::named(&frame.table) else {
                unknown_tables.push(frame.table.chars().take(64).collect());
                continue;
            };
            let rows = Frames::of(frame.rows)
                .map_err(|error| refuse_batch(seq, format!("table `{}`: {error}", table.name())))?;
            decoded_bytes += rows.decoded_bytes();
            frames.push((table, rows));
        }
        if decoded_bytes > MAX_DECODED_BYTES {
            let cause = format!("it decompresses to {decoded_bytes} bytes; the limit is {MAX_DECODED_BYTES}");
            return Err(refuse_batch(seq, cause));
        }
        let member = Member {
            attempt: 0,
            rank: sender.rank,
            world_size: sender.world_size,
            helper: sender.helper,
            host: sender.host,
            coordinator: sender.coordinator,
            launcher: sender.launcher,
            seat: sender.seat,
            started_ns: sender.started_ns,
            worked: sender.worked,
        };
        let delivery = Delivery {
            job,
            process,
            parent: sender.parent.parse().ok(),
            member,
            alive_ns: sender.alive_ns,
            seq,
            rows_sealed: batch.rows_sealed,
            ending,
            urgent: request.urgent,
            tables: Vec::new(),
            unknown_tables,
            objects: batch.objects.len() as u64,
            trigger: batch.trigger,
            window_ns: batch.window_ns,
        };
        Ok(Self { delivery, decoded_bytes, objects: batch.objects, frames })
    }

    pub fn compressed_bytes(&self) -> usize {
        self.frames.iter().map(|(_, rows)| rows.compressed_bytes()).sum()
    }

    pub fn decode(self) -> Result<Delivery, Status> {
        let mut delivery = self.delivery;
        for (table, rows) in self.frames {
            let rows = rows
                .receive(table)
                .map_err(|error| refuse_batch(delivery.seq, format!("table `{}`: {error}", table.name())))?;
            delivery.tables.extend((rows.count() > 0).then_some((table, rows)));
        }
        Ok(delivery)
    }
}
