//! One operation in a dump.

use gputrace_schema::classify;
use serde_json::{Value, json};

use crate::recording::cut;

pub struct Entry {
    pub comm: String,
    pub description: Option<String>,
    /// This process's own number for the group.
    pub group_id: Option<i64>,
    pub backend: Option<String>,
    pub op: String,
    pub seq: Option<i64>,
    /// For a send or receive, the indexes in the group of this rank and its peer.
    pub ends: Option<(usize, usize)>,
    pub created_ns: Option<i64>,
    pub duration_ns: Option<i64>,
    pub bytes: Option<i64>,
    pub dtype: Option<String>,
    pub is_finished: bool,
    /// Known only where the job ran with timing.
    pub has_started: bool,
    /// Sends and receives of one batch share this number.
    pub batch: Option<i64>,
    /// The innermost frame outside PyTorch, as `file.py:123`.
    pub code: Option<String>,
}

/// The JSON form has some numbers as strings.
pub fn integer(value: &Value) -> Option<i64> {
    value.as_i64().or_else(|| value.as_str()?.parse().ok())
}

pub fn text(value: &Value) -> Option<String> {
    value.as_str().map(|text| cut(text).into()).or_else(|| Some(value.as_i64()?.to_string()))
}

fn elements(tensors: &Value) -> Option<i64> {
    let product =
        |shape: &Value| shape.as_array()?.iter().try_fold(1i64, |all, size| all.checked_mul(integer(size)?));
    tensors.as_array()?.iter().try_fold(0i64, |all, shape| all.checked_add(product(shape)?))
}

pub fn is_users_file(file: &str) -> bool {
    file.ends_with(".py") && !file.contains("/torch/")
}

fn code(frames: &Value) -> Option<String> {
    frames.as_array()?.iter().find_map(|frame| {
        let file = frame["filename"].as_str().filter(|file| is_users_file(file))?;
        Some(format!("{}:{}", cut(file), integer(&frame["line"])?))
    })
}

impl Entry {
    pub fn attributes(&self) -> Option<String> {
        let fields = [
            self.code.as_ref().map(|code| ("code", json!(code))),
            self.has_started.then_some(("started", json!(true))),
        ];
        fields.iter().any(Option::is_some).then(|| Value::from_iter(fields.into_iter().flatten()).to_string())
    }

    pub fn of(entry: &Value) -> Option<Self> {
        // A cut leaves the last entry without some of its fields, and it would pass for unfinished.
        let state = entry["state"].as_str()?;
        let name = cut(entry["profiling_name"].as_str()?);
        let (backend, spelling) =
            name.split_once(':').map_or((None, name), |(backend, rest)| (Some(backend), rest));
        let (spelling, route) = spelling.split_once(' ').unwrap_or((spelling, ""));
        let op = classify::operation(spelling);
        let is_pairwise = entry["is_p2p"] == true || matches!(op, "send" | "recv");
        let ends = route.split_once("->").or_else(|| route.split_once("<-"));
        let spelled_type = entry["input_dtypes"][0].as_str();
        let element = spelled_type.and_then(classify::element_type);
        let count = elements(&entry["input_sizes"]).max(elements(&entry["output_sizes"]));
        Some(Self {
            comm: text(&entry["process_group"][0]).or_else(|| text(&entry["pg_id"]))?,
            description: text(&entry["process_group"][1]),
            group_id: integer(&entry["pg_id"]),
            backend: backend.map(Into::into),
            op: op.into(),
            seq: integer(&entry["collective_seq_id"]).or(integer(&entry["seq_id"])).filter(|_| !is_pairwise),
            ends: ends.and_then(|(own, peer)| own.trim().parse().ok().zip(peer.trim().parse().ok())),
            created_ns: integer(&entry["time_created_ns"]),
            duration_ns: entry["duration_ms"].as_f64().map(|ms| (ms * 1e6).round() as i64),
            bytes: count.zip(element).and_then(|(count, (_, size))| count.checked_mul(size)),
            dtype: element.map(|(name, _)| name).or(spelled_type.map(cut)).map(Into::into),
            // A device's operation that is retired and not completed has timed out. In some versions
            // Gloo's stay `scheduled` whatever became of them.
            is_finished: state == "completed"
                || (entry["retired"] == true && backend.is_some_and(classify::waits_on_the_host)),
            has_started: state == "started",
            batch: integer(&entry["p2p_seq_id"]).filter(|_| is_pairwise),
            code: code(&entry["frames"]),
        })
    }
}
