//! One operation in a dump.

use gputrace_schema::classify;
use serde_json::Value;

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

fn code(frames: &Value) -> Option<String> {
    frames.as_array()?.iter().find_map(|frame| {
        let file =
            frame["filename"].as_str().filter(|file| file.ends_with(".py") && !file.contains("/torch/"))?;
        Some(format!("{}:{}", cut(file), integer(&frame["line"])?))
    })
}

impl Entry {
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
            // In some versions Gloo's entries stay `scheduled`.
            is_finished: state == "completed" || entry["retired"] == true,
            code: code(&entry["frames"]),
        })
    }
}
