//! Recovery from a ring or a spool that holds anything at all, for `fuzz/`.
//!
//! An input is sections with `BETWEEN` between them. Checksums are added here, or no change would get past them.

use std::fs;
use std::path::Path;

use gputrace_identity::{Context, identify};
use gputrace_proto::Batch;
use gputrace_schema::{Table, ipc};
use prost::Message;

use super::atomic::Ordering::Relaxed;
use super::note::{Code, Device, Group, Note};
use super::words::{WORD, store_bytes};
use super::{CHUNK_WORDS, Layout, Ring, STEP};
use crate::clock::Ticker;
use crate::manifest::{End, Manifest};
use crate::ship::detail::Shelf;
use crate::ship::seal::{Occasion, Sealer};
use crate::ship::spool::{Claimed, Folder, Spool};

const BETWEEN: &[u8] = b"\xfe|\xfd|";
const LAYOUT: Layout = Layout { checkpoint_words: 2048, name_words: 256, slots: 8, chunks: 1 };
const RECOVERY: Occasion = Occasion::Recovery { end: End::Unknown, same_boot: false };
const OPEN_CHUNK: u64 = 1 << 16;
const NOTE_TAG: u64 = 6;

fn sections<const N: usize>(mut input: &[u8]) -> [&[u8]; N] {
    std::array::from_fn(|_| {
        let end = input.windows(BETWEEN.len()).position(|window| window == BETWEEN).unwrap_or(input.len());
        let section = &input[..end];
        input = input.get(end + BETWEEN.len()..).unwrap_or_default();
        section
    })
}

fn manifest() -> Manifest {
    Manifest {
        process: uuid::Uuid::nil(),
        identity: identify(&Context::default()),
        host: Default::default(),
        pid: 1,
        start_ticks: 0,
        parent_pid: None,
        parent: None,
        started_ns: 0,
        recording_ns: 0,
        command: String::new(),
        labels: None,
        environment: None,
        stall_ns: 1,
        ring: None,
        spool: Default::default(),
        spool_bytes: 1 << 20,
    }
}

fn ring_of(header: &[u8], names: &[u8], slots: &[u8], records: &[u8]) -> Ring {
    let ring = Ring::anonymous(LAYOUT).expect("there is memory");
    store_bytes(&ring.part(0)[STEP..], header);
    ring.sealed().store(0, Relaxed);
    store_bytes(ring.names(), names);
    store_bytes(ring.part(4), slots);
    let [state, words @ ..] = &ring.chunks()[0];
    state.store(OPEN_CHUNK | records.len().div_ceil(WORD).min(CHUNK_WORDS - 1) as u64, Relaxed);
    store_bytes(words, records);
    ring
}

/// Whatever a dead process left, the aggregator must take the batches that are made of it.
pub fn ring(input: &[u8]) {
    let ([checkpoint, header, names, slots, records, held], manifest) = (sections(input), manifest());
    let ring = ring_of(header, names, slots, records);
    ring.checkpoint().write(0, checkpoint);
    let Some(mut sealer) = Sealer::restore(&ring, 0) else { return };
    sealer.shelf = Shelf::default();
    sealer.shelf.put(1, Batch::decode(held).unwrap_or_default().tables);
    sealer.prepare_to_end(&manifest);
    let mut batches = Vec::new();
    while sealer.has_backlog() {
        batches.push(sealer.seal_backlog(&ring));
    }
    batches.push(sealer.seal(&ring, &manifest, RECOVERY));
    for frame in batches.iter().flat_map(|sealed| &sealed.batch.tables) {
        ipc::decode(Table::named(&frame.table).expect("a table"), &frame.rows).expect("sound rows");
    }
}

/// Of every kind of record and note, after a batch in either mode.
pub fn ring_seeds() -> Vec<Vec<u8>> {
    let bytes = |words: &[u64]| bytemuck::cast_slice::<_, u8>(words).to_vec();
    let names = [bytes(&[4]), b"name\0\0\0\0".into()].concat();
    let slots = bytes(&[2 | 1 << 16, 1 << 32, 5, 5, 0, 0]);
    let named = |tag: u64| bytes(&[[tag | 1 << 32].as_slice(), &[1; 16]].concat());
    let notes = [
        Note::Buffering,
        Note::Pausing(true),
        Note::Raised("error".into()),
        Note::Paused { why: "why".into(), duration_ns: Some(1) },
        Note::Version { library: "library".into(), version: "1".into() },
        Note::Device(Device::default()),
        Note::Group(Group::default()),
        Note::Code(Code::default()),
    ];
    let noted = notes.iter().map(|note| {
        let json = serde_json::to_vec(note).expect("plain data");
        let padding = vec![0; json.len().next_multiple_of(WORD) - json.len()];
        [bytes(&[NOTE_TAG | (json.len() as u64) << 16, 1]), json, padding].concat()
    });
    let mut seeds = Vec::new();
    for (records, summary) in
        (1..16).map(named).chain(noted).flat_map(|records| [(records.clone(), false), (records, true)])
    {
        let (ring, manifest) = (ring_of(&[], &names, &slots, &records), manifest());
        let mut sealer = Sealer::new(&ring, Ticker::Monotonic, &manifest);
        sealer.choose_detail(Some(summary));
        let seq = u64::from(summary && sealer.seal(&ring, &manifest, Occasion::Heartbeat).batch.seq == 1);
        let checkpoint = ring.checkpoint().read(seq).expect("it was just written");
        let held =
            Batch { tables: sealer.shelf.get(1).unwrap_or_default(), ..Batch::default() }.encode_to_vec();
        seeds.push(
            [checkpoint, bytes(&[0; 24]), names.clone(), slots.clone(), records.repeat(2), held]
                .join(BETWEEN),
        );
    }
    seeds
}

/// `scratch` is an empty folder. The manifest's own paths are never used.
pub fn spool(input: &[u8], scratch: &Path) {
    let [json, batches @ ..] = sections::<4>(input);
    let files = batches.iter().zip(1..).map(|(batch, seq): (_, u64)| {
        (seq.to_string(), [&crc32fast::hash(batch).to_le_bytes(), *batch].concat())
    });
    for (name, bytes) in files.chain([("lock".into(), Vec::new()), ("manifest.json".into(), json.into())]) {
        fs::write(scratch.join(name), bytes).expect("the folder can be written");
    }
    let Some(manifest) = Folder::read_manifest(scratch) else { return };
    let Ok(Claimed::Won(folder)) = Folder::claim(scratch) else { panic!("nobody else has it") };
    let closing = crate::ship::seal::closing_without_ring(&manifest, 0, 0, End::Unknown);
    manifest.sender(0);
    let mut spool = Spool::new(manifest, Some(folder));
    spool.add(closing);
    spool.shed_all_detail();
    // As the link goes through them.
    let (mut next, mut sent) = (0, 0);
    while let Some(sealed) = spool.next_from(next) {
        (next, sent) = (sealed.batch.seq.saturating_add(1), sent + 1);
        assert!(sent <= 4, "a batch is sent again and again");
    }
    spool.acknowledge(u64::MAX);
}

pub fn spool_seeds() -> Vec<Vec<u8>> {
    let (ring, manifest) = (ring_of(&[], &[], &[], &[]), manifest());
    let mut sealer = Sealer::new(&ring, Ticker::Monotonic, &manifest);
    let batches = [Occasion::Heartbeat, Occasion::Drain, RECOVERY].map(|occasion| {
        let sealed = sealer.seal(&ring, &manifest, occasion);
        [sealed.time_ns.to_le_bytes().into(), sealed.batch.encode_to_vec()].concat()
    });
    vec![[&[manifest.to_json()][..], &batches].concat().join(BETWEEN)]
}
