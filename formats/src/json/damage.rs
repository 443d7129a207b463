//! What was wrong with a file's JSON, and where.

use crate::Recording;

const OFFSETS_SHOWN: usize = 5;

#[derive(Default)]
pub struct Tally {
    pub count: i64,
    offsets: Vec<String>,
}

impl Tally {
    pub fn add(&mut self, offset: u64) {
        self.count += 1;
        self.offsets.extend((self.offsets.len() < OFFSETS_SHOWN).then(|| offset.to_string()));
    }

    fn places(&self) -> String {
        let more = if self.count > OFFSETS_SHOWN as i64 { " and later" } else { "" };
        format!("at byte {}{more}", self.offsets.join(", "))
    }
}

#[derive(Default)]
pub struct Damage {
    pub repaired: Tally,
    pub skipped: Tally,
    pub cut_at: Option<u64>,
    /// Where something follows the end of the document.
    pub excess_at: Option<u64>,
}

impl Damage {
    pub fn report_to(&self, recording: &mut Recording) {
        let Self { repaired, skipped, .. } = self;
        if repaired.count > 0 {
            let (count, places) = (repaired.count, repaired.places());
            recording.note(format!(
                "repaired text that was not escaped or not UTF-8 in {count} of its records, {places}"
            ));
        }
        if skipped.count > 0 {
            let (count, places) = (skipped.count, skipped.places());
            recording.gap(
                "dropped",
                Some(count),
                format!("skipped {count} of its records as damaged, {places}"),
            );
        }
        if let Some(offset) = self.cut_at {
            recording.truncated(&format!("its JSON breaks off at byte {offset}"));
        }
        if let Some(offset) = self.excess_at {
            recording.gap(
                "dropped",
                None,
                format!("skipped all from byte {offset}, which follows the end of its JSON"),
            );
        }
    }
}
