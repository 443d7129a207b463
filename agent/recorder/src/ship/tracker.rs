//! Keeps a process's identity current: its rank may arrive late, and its job is fixed once it is sent.

use std::fs::File;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use gputrace_identity::{Context, Host, Lineage, Role, identify, masked_command};
use uuid::Uuid;

use crate::hook::process::{Environment, Start};
use crate::hook::recorder::Recorder;
use crate::manifest::{Manifest, json_object};
use crate::ring::{self, Ring};
use crate::{Config, folders};

/// How long the batches of a process with no rank wait for one.
const RANK_WAIT: Duration = Duration::from_secs(30);
const CHECK_WITHOUT_RANK: Duration = Duration::from_millis(100);
const CHECK_WITH_RANK: Duration = Duration::from_secs(1);

pub struct Tracker {
    context: Context,
    ancestor: Option<Uuid>,
    began: Instant,
    last_check: Instant,
    /// Whether batches may be sent, and so whether the job and the attempt's keys are fixed.
    pub released: bool,
    version: u64,
}

impl Tracker {
    pub fn new(start: Start, process: Uuid) -> (Self, Manifest) {
        let Start { config, argv, forked, started_ns, environment, .. } = start;
        let lineage = Lineage::of_this_process(argv, forked);
        let ancestor = recording_ancestor(&folders::rings(config), &lineage);
        let context = Context {
            host: Host::current(&environment.variables),
            variables: environment.variables,
            set_own_variables: environment.changed_since_start,
            works_as_rank: false,
            recording_ancestor: ancestor.as_ref().map(|ancestor| ancestor.identity.clone()),
            lineage,
        };
        let mut manifest = Manifest {
            process,
            identity: identify(&context),
            host: context.host.clone(),
            pid: context.lineage.own.pid,
            start_ticks: context.lineage.own.start_ticks,
            parent_pid: context.lineage.ancestors.first().map(|parent| parent.pid),
            parent: None,
            started_ns,
            command: masked_command(&context.lineage.own.argv),
            labels: json_object(&config.labels),
            environment: None,
            summary_only: config.summary_only,
            stall_ns: config.stall.as_nanos().try_into().unwrap_or(i64::MAX),
            ring: None,
            spool: Default::default(),
            spool_bytes: config.spool_bytes,
        };
        let (now, ancestor) = (Instant::now(), ancestor.map(|ancestor| ancestor.process));
        let tracker = Self { context, ancestor, began: now, last_check: now, released: false, version: 0 };
        tracker.describe(&mut manifest);
        (tracker, manifest)
    }

    pub fn is_excluded(config: &Config, manifest: &Manifest) -> bool {
        manifest.identity.placement.rank.is_some_and(|rank| !config.ranks.contains(rank))
    }

    fn describe(&self, manifest: &mut Manifest) {
        manifest.parent = self.ancestor.filter(|_| manifest.identity.role == Some(Role::Helper));
        manifest.environment = serde_json::to_string(&self.context.variables.recorded()).ok();
    }

    /// The new manifest, if anything in it has changed. It is already in the ring.
    pub fn revise(&mut self, recorder: &Recorder, current: &Manifest) -> Option<Manifest> {
        let has_rank = current.identity.placement.rank.is_some();
        if self.last_check.elapsed() >= if has_rank { CHECK_WITH_RANK } else { CHECK_WITHOUT_RANK } {
            self.last_check = Instant::now();
            // A rank that works as one has met its peers, so its variables have had their say.
            recorder.environment_due.store(!(has_rank && self.context.works_as_rank), Relaxed);
        }
        let works_as_rank = recorder.works_as_rank.load(Relaxed);
        let environment = recorder.new_environment.try_lock().ok().and_then(|mut inbox| inbox.take());
        if environment.is_none() && works_as_rank == self.context.works_as_rank {
            return None;
        }
        self.context.works_as_rank = works_as_rank;
        if let Some(Environment { variables, changed_since_start, .. }) = environment {
            (self.context.variables, self.context.set_own_variables) = (variables, changed_since_start);
        }
        let mut manifest = Manifest { identity: identify(&self.context), ..current.clone() };
        if self.released {
            manifest.identity.job = current.identity.job.clone();
            manifest.identity.job_source.clone_from(&current.identity.job_source);
            manifest.identity.attempt = current.identity.attempt.clone();
        }
        self.describe(&mut manifest);
        self.version += 1;
        publish(&recorder.ring, self.version, &manifest);
        Some(manifest)
    }

    pub fn release_if_due(&mut self, manifest: &Manifest) {
        self.released |= manifest.identity.placement.rank.is_some() || self.began.elapsed() >= RANK_WAIT;
    }
}

pub fn publish(ring: &Ring, version: u64, manifest: &Manifest) {
    let mut json = manifest.to_json();
    if !ring.manifest().fits(&json) {
        json = Manifest { environment: None, labels: None, ..manifest.clone() }.to_json();
    }
    ring.manifest().write(version, &json);
}

fn recording_ancestor(rings: &Path, lineage: &Lineage) -> Option<Manifest> {
    let entries = folders::entries(rings);
    lineage.ancestors.iter().find_map(|ancestor| {
        let own = entries.iter().filter(|(stem, path)| stem.pid == ancestor.pid && folders::is_ring(path));
        let manifests = own.filter_map(|(_, path)| {
            let ring = ring::file::open(&File::options().read(true).write(true).open(path).ok()?).ok()?;
            Manifest::parse(&ring.manifest().read_newest()?)
        });
        // After `exec`, one pid has several rings.
        manifests
            .filter(|manifest| manifest.start_ticks == ancestor.start_ticks)
            .max_by_key(|manifest| manifest.started_ns)
    })
}
