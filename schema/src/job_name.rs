//! Job names. They are folder names and Hive partition values, so the alphabet is small.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

const MAX_LENGTH: usize = 128;

/// `none` holds the zero-row files, and DuckDB reads the partition value `null` as NULL.
const RESERVED: [&str; 2] = ["none", "null"];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct JobName(String);

#[derive(Debug, thiserror::Error)]
#[error(
    "{0:?} is not a job name: use 1 to {MAX_LENGTH} ASCII letters, digits, '.', '_' or '-', \
     starting with a letter or digit, other than `none` and `null`"
)]
pub struct JobNameError(String);

fn is_allowed(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-')
}

impl JobName {
    /// The nearest valid name. Different texts may give the same one.
    pub fn sanitize(text: &str) -> Self {
        let start = text.trim_start_matches(|c: char| !c.is_ascii_alphanumeric());
        let name: String =
            start.chars().take(MAX_LENGTH).map(|c| if is_allowed(c) { c } else { '-' }).collect();
        name.parse().unwrap_or_else(|_| Self(format!("job-{name}")))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for JobName {
    type Err = JobNameError;

    fn from_str(name: &str) -> Result<Self, JobNameError> {
        let valid = name.len() <= MAX_LENGTH
            && name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(is_allowed)
            && !RESERVED.iter().any(|reserved| name.eq_ignore_ascii_case(reserved));
        if valid {
            Ok(Self(name.into()))
        } else {
            Err(JobNameError(name.chars().take(MAX_LENGTH + 8).collect()))
        }
    }
}

impl TryFrom<String> for JobName {
    type Error = JobNameError;

    fn try_from(name: String) -> Result<Self, JobNameError> {
        name.parse()
    }
}

impl fmt::Display for JobName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_leave_a_folder_or_confuse_a_reader_are_refused_and_can_be_mended() {
        for name in
            ["", "..", "../x", "a/b", "a=b", "a b", "a'b", "-x", "None", "NULL", "é", &"x".repeat(129)]
        {
            assert!(name.parse::<JobName>().is_err(), "{name}");
            assert!(JobName::sanitize(name).as_str().parse::<JobName>().is_ok(), "{name}");
        }
        for name in ["007", "slurm-48211", "a.b_c", &"x".repeat(128)] {
            assert_eq!(JobName::sanitize(name).as_str(), name);
        }
    }
}
