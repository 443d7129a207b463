//! Commands that work alike on a store and on a server's URL.
//!
//! Either way a `Question` is answered where the store is, by the same code, and the answer is printed here.

mod client;
mod routes;

use std::process::ExitCode;

use gputrace_store::Store;
pub use routes::router;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::terminal::{self, printable};

/// Its fields are a route's parameters, and hold text as it is typed after a command.
pub trait Question: Serialize + DeserializeOwned + Send + 'static {
    const ROUTE: &str;
    /// Such a one is sent by POST, with its fields as JSON, which another site cannot make a browser do.
    const CHANGES_THE_JOB: bool = false;

    async fn answer(&self, store: &Store, form: Form) -> anyhow::Result<Answer>;
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Form {
    Text,
    Json,
}

/// Clients and servers are upgraded separately: only add fields.
#[derive(Default, Serialize, Deserialize)]
pub struct Answer {
    /// For stdout. JSON is one line.
    pub lines: Vec<String>,
    /// For stderr. Each makes the command fail.
    #[serde(default)]
    pub errors: Vec<String>,
    #[serde(default)]
    pub remarks: Vec<String>,
    /// Of a report's findings.
    #[serde(default)]
    pub kinds: Vec<String>,
    /// For `report --watch` and `report --html`.
    pub frame: Option<crate::report::Frame>,
    pub html: Option<String>,
}

/// A parameter that does not parse.
#[derive(Debug)]
pub struct BadParameter(pub String);

impl std::error::Error for BadParameter {}

impl std::fmt::Display for BadParameter {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(formatter)
    }
}

pub fn parameter<T, E: std::fmt::Display>(
    name: &str,
    text: &Option<String>,
    parse: impl Fn(&str) -> Result<T, E>,
) -> Result<Option<T>, BadParameter> {
    text.as_deref().map(parse).transpose().map_err(|cause| BadParameter(format!("bad `{name}`: {cause}")))
}

/// Of a list with commas, which may be empty.
pub fn each<T, E>(text: &str, parse: impl Fn(&str) -> Result<T, E>) -> Result<Vec<T>, E> {
    text.split(',').filter(|item| !item.is_empty()).map(parse).collect()
}

fn is_url(location: &str) -> bool {
    let scheme = location.split_once("://").map(|(scheme, _)| scheme.to_ascii_lowercase());
    matches!(scheme.as_deref(), Some("http" | "https"))
}

impl Form {
    pub fn of(json: bool) -> Self {
        if json { Self::Json } else { Self::Text }
    }

    /// A line that is safe in a terminal. In JSON it still means the same.
    fn tame(self, line: &str) -> String {
        let safe = printable(line);
        if self == Self::Text || safe == line {
            return safe;
        }
        let escaped = |(own, safe): (char, char)| {
            if own == safe { own.into() } else { format!("\\u{:04x}", own as u32) }
        };
        line.chars().zip(safe.chars()).map(escaped).collect()
    }
}

/// `location` is a store or a server's URL. The lines that come back are safe to print.
pub async fn ask(location: &str, question: &impl Question, form: Form) -> anyhow::Result<Answer> {
    let answer = match is_url(location) {
        true => client::ask(location, question, form).await?,
        false => question.answer(&Store::open(location).await?, form).await?,
    };
    Ok(Answer { lines: answer.lines.iter().map(|line| form.tame(line)).collect(), ..answer })
}

impl Answer {
    pub fn print(&self) -> anyhow::Result<ExitCode> {
        self.errors.iter().chain(&self.remarks).for_each(|line| terminal::say(line));
        terminal::print(&self.lines.join("\n"))?;
        Ok(if self.errors.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}
