//! Writers, readers, compaction and retention at once, on a seeded schedule that may freeze or kill any of
//! them between two requests. `GPUTRACE_TEST_SEEDS` asks for more runs.

mod faults;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use fastrand::Rng;
pub use faults::Faults;
use faults::{Faulty, INJECTED};
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use gputrace_schema::{JobName, RangeRow, Rows, StepRow, Table, owners};
use object_store::ObjectStore;
use object_store::local::LocalFileSystem;
use object_store::memory::InMemory;
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;
use uuid::Uuid;

use crate::*;

const PROCESSES: u128 = 2;
/// Enough commits for the log to be trimmed.
const BATCHES: u64 = 80;
const TABLES: [Table; 2] = [Table::Steps, Table::Ranges];

/// A process and one of its batches. Each batch has one row in each table.
type Key = (Uuid, u64);

fn keys(batch: &arrow_array::RecordBatch) -> Vec<Key> {
    let times = arrow_array::cast::AsArray::as_primitive::<arrow_array::types::Int64Type>(batch.column(3));
    owners(batch)
        .unwrap()
        .zip(times)
        .map(|(owner, time)| (owner.process.parse().unwrap(), time.unwrap() as u64))
        .collect()
}

/// With no runtime, so that nothing happens on another thread.
fn finish<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    loop {
        if let Poll::Ready(outcome) = future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            return outcome;
        }
    }
}

struct World {
    plain: Store,
    job: JobName,
    expires: bool,
    acknowledged: RefCell<BTreeMap<Uuid, u64>>,
    /// Files that were in a table and have left it.
    departed: RefCell<BTreeSet<String>>,
    present: RefCell<BTreeMap<String, Vec<Key>>>,
}

impl World {
    fn faulty(&self, seed: u64) -> Store {
        let faults = Arc::new(Faults { random: Mutex::new(Rng::with_seed(seed)), chance: 0.004 });
        let (inner, renames) = (self.plain.objects.clone(), self.plain.root.is_some());
        let mut store = self.plain.clone();
        (store.objects, store.faults) =
            (Arc::new(Faulty { inner, faults: faults.clone(), renames, deletes: true }), Some(faults));
        store
    }

    /// As a replica: it takes a batch that is not acknowledged, which another may be storing too.
    async fn write(&self, store: Store, seed: u64) {
        let (mut log, mut random) = (JobLog::new(store, self.job.clone()), Rng::with_seed(seed));
        loop {
            let process = Uuid::from_u128(random.u128(..PROCESSES));
            let seq = BATCHES.min(self.acknowledged.borrow().get(&process).unwrap_or(&0) + 1);
            if Self::store_batch(&mut log, process, seq).await.is_ok() {
                self.acknowledged
                    .borrow_mut()
                    .entry(process)
                    .and_modify(|last| *last = seq.max(*last))
                    .or_insert(seq);
            }
        }
    }

    async fn store_batch(log: &mut JobLog, process: Uuid, seq: u64) -> Result<()> {
        while log.catch_up().await?.progress.get(&process).is_none_or(|progress| progress.seq < seq) {
            let mut rows = Rows::default();
            rows.push(&StepRow { start_ns: seq as i64, ..StepRow::default() });
            rows.push(&RangeRow { start_ns: Some(seq as i64), ..RangeRow::default() });
            let file =
                |(table, rows)| encode(table, vec![Part { process, rank: None, attempt: 0, rows }]).unwrap();
            let changes = Changes {
                members: [(process, Member::default())].into(),
                progress: [(process, Progress { seq, ..Progress::default() })].into(),
                ..Changes::default()
            };
            if log.commit(rows.finish().map(file).collect(), changes).await? == Committed::Yes {
                break;
            }
        }
        Ok(())
    }

    async fn keep(&self, store: Store, seed: u64) {
        let mut random = Rng::with_seed(seed);
        loop {
            let detail_age = (self.expires && random.bool()).then_some(Duration::ZERO);
            let policy = Policy {
                compaction: (random.u8(..4) > 0).then_some(Compaction::All),
                retention: Retention { detail_age, ..Retention::default() },
                ..Policy::default()
            };
            Upkeep::new(store.clone(), policy).pass().await;
            for _ in 0..random.u8(..60) {
                store.faults.as_ref().unwrap().delay().await;
            }
        }
    }

    async fn read(&self, store: Store) {
        let mut listing = Listing::empty(self.job.clone());
        loop {
            let acknowledged = self.acknowledged.borrow().clone();
            let outcome = match store.refresh(&mut listing).await {
                Ok(()) => self.check_scan(&store, &listing, &acknowledged).await,
                failed => failed,
            };
            if let Err(error) = outcome {
                assert!(
                    matches!(error, StoreError::Moved(_)) || error.to_string().contains(INJECTED),
                    "{error}"
                );
            }
        }
    }

    /// It has what was acknowledged, and each row once. Only the oldest detail may be missing.
    async fn check_scan(
        &self,
        store: &Store,
        listing: &Listing,
        acknowledged: &BTreeMap<Uuid, u64>,
    ) -> Result<()> {
        let progress = &listing.ledger.progress;
        assert!(acknowledged.iter().all(|(process, &seq)| progress[process].seq >= seq));
        for table in TABLES {
            let mut found = Vec::new();
            let collect = |batch: &_| {
                found.extend(keys(batch));
                Ok(())
            };
            store.scan(listing, &Scan::of(table), collect).await?;
            found.sort();
            for (&process, progress) in progress {
                let own = Vec::from_iter(found.iter().filter(|key| key.0 == process).map(|key| key.1));
                let has_expired = table.is_detail() && listing.expired(0).detail_ns.is_some();
                let first = if has_expired { own.first().copied().unwrap_or(progress.seq + 1) } else { 1 };
                assert_eq!(own, Vec::from_iter(first..=progress.seq), "{table:?}");
            }
        }
        Ok(())
    }

    fn glob(&self, path: String) -> Vec<String> {
        match &self.plain.root {
            _ if path.ends_with(".parquet") => vec![path],
            // `object_store` would take ten times as long.
            Some(root) => {
                let names = folder::names(&root.join(&path)).unwrap();
                names.iter().flat_map(|name| self.glob(format!("{path}/{name}"))).collect()
            }
            None => {
                let found = finish(self.plain.all_under(&path.into())).unwrap();
                found.into_iter().map(|object| object.location.into()).collect()
            }
        }
    }

    /// What a glob would find, at every moment of a run.
    fn check_glob(&self) {
        let (mut present, mut departed) = (self.present.borrow_mut(), self.departed.borrow_mut());
        let paths = TABLES.into_iter().flat_map(|table| self.glob(layout::of_job(table, &self.job).into()));
        let paths = BTreeSet::from_iter(paths);
        if paths.iter().eq(present.keys()) {
            return;
        }
        assert!(paths.is_disjoint(&departed), "a file came back");
        departed.extend(present.keys().filter(|path| !paths.contains(*path)).cloned());
        present.retain(|path, _| paths.contains(path));
        for path in paths {
            present.entry(path).or_insert_with_key(|path| {
                let batches = ParquetRecordBatchReader::try_new(
                    finish(self.plain.get(&path.as_str().into())).unwrap().unwrap(),
                    8192,
                );
                batches.unwrap().flat_map(|batch| keys(&batch.unwrap())).collect()
            });
        }
        for table in TABLES {
            let own = present.iter().filter(|(path, _)| path.starts_with(table.name()));
            let rows = Vec::from_iter(own.flat_map(|(_, keys)| keys));
            let distinct = BTreeSet::from_iter(rows.iter().copied());
            assert!(self.plain.root.is_none() || rows.len() == distinct.len(), "a folder shows a row twice");
            for (&process, &last) in
                self.acknowledged.borrow().iter().filter(|_| !(self.expires && table.is_detail()))
            {
                assert!(
                    (1..=last).all(|seq| distinct.contains(&(process, seq))),
                    "an acknowledged row is missing"
                );
            }
        }
    }

    fn start(&self, role: usize, seed: u64) -> LocalBoxFuture<'_, ()> {
        match role {
            0..3 => self.write(self.faulty(seed), seed).boxed_local(),
            3..5 => self.keep(self.faulty(seed), seed).boxed_local(),
            _ => self.read(self.faulty(seed)).boxed_local(),
        }
    }

    fn is_done(&self) -> bool {
        self.acknowledged.borrow().values().sum::<u64>() == PROCESSES as u64 * BATCHES
    }

    fn run(&self, random: &mut Rng) {
        let mut actors = Vec::from_iter((0..6).map(|role| self.start(role, random.u64(..))));
        // Each is replaced meanwhile, and wakes for a while once the world has moved on.
        let mut frozen = Vec::new();
        let take_turns = |actor: &mut LocalBoxFuture<'_, ()>, turns| {
            for _ in 0..turns {
                let _ = actor.as_mut().poll(&mut Context::from_waker(Waker::noop()));
                self.check_glob();
            }
        };
        for _ in 0..100_000 {
            let role = random.usize(..actors.len());
            // A pass of compaction takes many more requests than a commit.
            let (rarity, pace) = if (3..5).contains(&role) { (200, 120) } else { (100, 40) };
            match random.u8(..rarity) {
                _ if self.is_done() => break,
                0..2 => actors[role] = self.start(role, random.u64(..)),
                2..8 => frozen.push(std::mem::replace(&mut actors[role], self.start(role, random.u64(..)))),
                8..11 if !frozen.is_empty() => {
                    take_turns(&mut frozen.swap_remove(random.usize(..frozen.len())), 30)
                }
                _ => take_turns(&mut actors[role], random.u8(1..pace)),
            }
        }
        assert!(self.is_done(), "the writers were starved");
        frozen.iter_mut().for_each(|actor| take_turns(actor, 30));
    }

    /// Tells whether the log was trimmed.
    fn check_the_end(&self) -> bool {
        assert!(finish(self.plain.finish_commits()).is_empty());
        self.check_glob();
        let listing = finish(self.plain.listing(&self.job)).unwrap();
        let listed = BTreeSet::from_iter(listing.files.iter().map(|file| file.path.clone()));
        assert!(listed.iter().eq(self.present.borrow().keys()), "the tables differ from the log");
        finish(self.check_scan(&self.plain, &listing, &self.acknowledged.borrow().clone())).unwrap();
        assert!(listing.rewrites >= 3, "too little was compacted");
        let was_trimmed = finish(self.plain.snapshots(&self.job)).unwrap().floor() > 0;

        // A day later, all of it can go.
        let retention = Retention { age: Some(Duration::from_secs(1)), ..Retention::default() };
        let mut upkeep = Upkeep::new(self.plain.clone(), Policy { retention, ..Policy::default() });
        let outcome = finish(upkeep.pass_at(now_ns() + 86_400_000_000_000));
        assert_eq!((outcome.errors.len(), outcome.expired_jobs), (0, 1));
        let count = |folder| finish(self.plain.all_under(&folder)).unwrap().len();
        let folders =
            [layout::of_job(Table::Steps, &self.job), layout::staging(&self.job), layout::log(&self.job)];
        assert_eq!(folders.map(count), [0, 0, 3]);
        was_trimmed
    }
}

fn trial(seed: u64, in_folder: bool) -> bool {
    println!("seed {seed}");
    let folder = tempfile::tempdir().unwrap();
    let objects: Arc<dyn ObjectStore> = match in_folder {
        true => Arc::new(LocalFileSystem::new_with_prefix(folder.path()).unwrap()),
        false => Arc::new(InMemory::new()),
    };
    let plain = Store::over(objects, "chaos", in_folder.then(|| folder.path()));
    finish(plain.furnish()).unwrap();
    let (acknowledged, departed, present) = Default::default();
    let world =
        World { plain, job: "job".parse().unwrap(), expires: seed % 2 == 1, acknowledged, departed, present };
    world.run(&mut Rng::with_seed(seed));
    world.check_the_end()
}

fn trials(usual: u64, in_folder: bool) {
    let seeds = std::env::var("GPUTRACE_TEST_SEEDS").map_or(usual, |count| count.parse().unwrap());
    assert!((0..seeds).filter(|&seed| trial(seed, in_folder)).count() > 0, "no log was trimmed");
}

#[test]
fn on_s3_no_row_is_lost_and_no_file_comes_back() {
    trials(8, false);
}

#[test]
fn in_a_folder_a_glob_has_each_row_once_at_every_moment() {
    trials(2, true);
}

#[test]
fn no_commit_follows_one_whose_staged_files_could_still_be_copied() {
    let faults = Arc::new(Faults { random: Mutex::new(Rng::with_seed(0)), chance: 0.0 });
    let objects = Faulty { inner: Arc::new(InMemory::new()), faults, renames: false, deletes: false };
    let mut log = JobLog::new(Store::over(Arc::new(objects), "chaos", None), "job".parse().unwrap());
    for seq in [1, 2] {
        assert!(finish(World::store_batch(&mut log, Uuid::nil(), seq)).is_err());
        assert_eq!(finish(log.store.ledger(&log.listing.job)).unwrap().head, 1);
    }
}

#[tokio::test]
async fn a_rewrite_that_outlasts_its_pass_lands_what_it_has_merged() {
    let store = Store::over(Arc::new(InMemory::new()), "late", None);
    let mut log = JobLog::new(store.clone(), "job".parse().unwrap());
    for seq in [1, 2] {
        World::store_batch(&mut log, Uuid::nil(), seq).await.unwrap();
    }
    let policy = Policy { compaction: Some(Compaction::All), ..Policy::default() };
    // On a busy machine a short pass may be over before it begins.
    for limit in (4..16).map(|power| Duration::from_millis(1 << power)) {
        let mut upkeep = Upkeep::new(store.clone(), Policy { time_limit: Some(limit), ..policy.clone() });
        let turn = policy.turns.take().await;
        let give_up_late = async {
            tokio::time::sleep(limit).await;
            drop(turn);
        };
        let (outcome, ()) = futures_util::future::join(upkeep.pass(), give_up_late).await;
        assert!(outcome.is_cut_short);
        if outcome.merged.files > 0 {
            assert_eq!((outcome.merged.files, outcome.made.files), (2, 1));
            break;
        }
    }
    let rest = Upkeep::new(store, policy).pass().await;
    assert_eq!((rest.merged.files, rest.made.files, rest.is_cut_short), (2, 1, false));
}
