//! Walks the outer levels of a document, and holds one inner value at a time.

use std::io::Read;

use super::Node;
use super::damage::Damage;
use super::tokens::{self, MAX_DEPTH, MAX_STRING_BYTES, Place, Stop, Token};
use crate::{Error, Result};

const READ_BYTES: usize = 256 << 10;
const MAX_VALUE_BYTES: usize = 16 << 20;
const LOOKAHEAD_BYTES: usize = 512;
/// Records begin with one of these, and the objects inside them rarely follow a comma.
const FIRST_KEYS: [&str; 10] = ["ph", "name", "cat", "pid", "tid", "ts", "args", "dur", "size", "record_id"];

pub struct Stream<'a> {
    reader: Box<dyn Read + 'a>,
    buffer: Vec<u8>,
    at: usize,
    /// Of the buffer's start, in the file.
    offset: u64,
    has_ended: bool,
    /// The brackets that are open.
    open: Vec<u8>,
    landmarks: &'a [&'a str],
    is_skipping: bool,
    tokens: Vec<Token>,
    damage: Damage,
}

impl<'a> Stream<'a> {
    pub fn new(reader: Box<dyn Read + 'a>, landmarks: &'a [&'a str]) -> Self {
        let (buffer, open, tokens, damage) = Default::default();
        Self {
            reader,
            buffer,
            at: 0,
            offset: 0,
            has_ended: false,
            open,
            landmarks,
            is_skipping: false,
            tokens,
            damage,
        }
    }

    fn position(&self) -> u64 {
        self.offset + self.at as u64
    }

    /// False at the end of the file.
    fn read_more(&mut self) -> Result<bool> {
        self.buffer.drain(..self.at);
        (self.offset, self.at) = (self.position(), 0);
        let wanted = READ_BYTES.max(self.buffer.len()) as u64;
        if !self.has_ended {
            self.has_ended = self.reader.by_ref().take(wanted).read_to_end(&mut self.buffer)? == 0;
        }
        Ok(!self.has_ended)
    }

    fn skip_while(&mut self, is_skipped: impl Fn(u8) -> bool) -> Result<Option<u8>> {
        loop {
            let rest = &self.buffer[self.at..];
            self.at += rest.iter().position(|&byte| !is_skipped(byte)).unwrap_or(rest.len());
            if self.at < self.buffer.len() || !self.read_more()? {
                return Ok(self.buffer.get(self.at).copied());
            }
        }
    }

    pub fn is_inside(&self) -> bool {
        !self.open.is_empty()
    }

    pub fn peek(&mut self) -> Result<Option<u8>> {
        self.skip_while(|byte| byte.is_ascii_whitespace())
    }

    /// Goes into the next value if it begins with `bracket`, and otherwise skips it.
    pub fn enter(&mut self, bracket: u8) -> Result<bool> {
        if self.peek()? != Some(bracket) {
            return self.value().map(|_| false);
        }
        self.at += 1;
        self.open.push(bracket);
        Ok(true)
    }

    /// Whether the array or object has more. If not, it is left.
    pub fn has_next(&mut self) -> Result<bool> {
        match self.skip_while(|byte| byte == b',' || byte.is_ascii_whitespace())? {
            Some(b']' | b'}') => self.at += 1,
            Some(_) => return Ok(true),
            // The Chrome format lets a bare array of events stay open.
            None if self.open == b"[" => {}
            None => self.cut(),
        }
        self.open.pop();
        Ok(false)
    }

    fn cut(&mut self) {
        let position = self.position();
        self.damage.cut_at.get_or_insert(position);
        self.at = self.buffer.len();
    }

    pub fn next_key(&mut self) -> Result<Option<String>> {
        while self.has_next()? {
            if let Some(key) = self.scan(Place::Key)?.map(|key| key.text().unwrap_or_default().into_owned()) {
                self.pass_colon()?;
                return Ok(Some(key));
            }
        }
        Ok(None)
    }

    /// `None` for one that is damaged.
    pub fn value(&mut self) -> Result<Option<Node<'_>>> {
        self.scan(if self.open.last() == Some(&b'{') { Place::Field } else { Place::Item })
    }

    /// Visits the items of the next value, if it is an array.
    pub fn for_each(&mut self, mut visit: impl FnMut(Node<'_>) -> Result<()>) -> Result<()> {
        if self.enter(b'[')? {
            while self.has_next()? {
                self.value()?.map(&mut visit).transpose()?;
            }
        }
        Ok(())
    }

    /// In parts, so that a large value that nobody wants breaks no limit.
    pub fn skip(&mut self) -> Result<()> {
        let depth = self.open.len();
        self.is_skipping = true;
        loop {
            match self.peek()? {
                Some(bracket @ (b'[' | b'{')) if self.open.len() < 5 => _ = self.enter(bracket)?,
                _ => _ = self.value()?,
            }
            while self.open.len() > depth && !self.has_next()? {}
            if self.open.len() > depth && self.open.last() == Some(&b'{') && self.scan(Place::Key)?.is_some()
            {
                self.pass_colon()?;
            }
            if self.open.len() <= depth {
                self.is_skipping = false;
                return Ok(());
            }
        }
    }

    fn pass_colon(&mut self) -> Result<()> {
        self.at += usize::from(self.peek()? == Some(b':'));
        Ok(())
    }

    fn scan(&mut self, place: Place) -> Result<Option<Node<'_>>> {
        self.peek()?;
        let position = self.position();
        let refuse =
            |cause: String| Err(Error::PastLimit(format!("at byte {position} {cause}, which is the limit")));
        let too_large = || refuse(format!("a record has over {} MiB", MAX_VALUE_BYTES >> 20));
        loop {
            match tokens::scan(&self.buffer[self.at..], place, self.open.len(), &mut self.tokens) {
                Ok(scanned) if scanned.length > MAX_VALUE_BYTES => return too_large(),
                Ok(scanned) => {
                    let bytes = &self.buffer[self.at..][..scanned.length];
                    if scanned.is_repaired || str::from_utf8(bytes).is_err() {
                        self.damage.repaired.add(position);
                    }
                    self.at += scanned.length;
                    return Ok(Some(Node::new(bytes, &self.tokens)));
                }
                Err(Stop::TooDeep) => return refuse(format!("its JSON nests over {MAX_DEPTH} deep")),
                Err(Stop::StringTooLong) => {
                    return refuse(format!("a string has over {} MiB", MAX_STRING_BYTES >> 20));
                }
                Err(Stop::NeedsMore) if self.buffer.len() - self.at > MAX_VALUE_BYTES => return too_large(),
                Err(Stop::NeedsMore) if self.read_more()? => {}
                Err(Stop::NeedsMore) => {
                    self.cut();
                    return Ok(None);
                }
                Err(Stop::Damaged) => {
                    self.damage.skipped.add(position);
                    self.find_footing(place)?;
                    return Ok(None);
                }
            }
        }
    }

    /// Moves on to the next record of an array or to its end; from elsewhere, to a landmark.
    fn find_footing(&mut self, place: Place) -> Result<()> {
        let (mut previous, is_in_records) = (0, place == Place::Item && !self.is_skipping);
        loop {
            self.at += 1;
            while self.buffer.len() - self.at < LOOKAHEAD_BYTES && self.read_more()? {}
            let rest = &self.buffer[self.at..];
            let Some(&byte) = rest.first() else {
                self.cut();
                return Ok(());
            };
            let after = || rest[1..rest.len().min(LOOKAHEAD_BYTES)].trim_ascii_start();
            let has_key = |text: &[u8], key: &str| {
                text.strip_prefix(b"\"")
                    .and_then(|text| text.strip_prefix(key.as_bytes())?.strip_prefix(b"\""))
                    .is_some()
            };
            let is_found = match (is_in_records, previous, byte) {
                (true, b':' | b'[', b'{') => false,
                (true, _, b'{') => FIRST_KEYS.iter().any(|key| has_key(after(), key)),
                (true, b'}', b']') => matches!(after(), [] | [b'}' | b',', ..]),
                (false, _, b'"') => self.landmarks.iter().any(|key| has_key(rest, key)),
                _ => false,
            };
            if is_found {
                self.open.truncate(if is_in_records { usize::MAX } else { 1 });
                return Ok(());
            }
            previous = if byte.is_ascii_whitespace() { previous } else { byte };
        }
    }

    pub fn finish(mut self) -> Result<Damage> {
        self.damage.excess_at = self.peek()?.map(|_| self.position());
        Ok(self.damage)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::{Value, json};

    use super::*;

    fn read(text: &[u8]) -> Result<(Vec<Value>, Damage)> {
        let (mut json, mut items) = (Stream::new(Box::new(text), &[]), Vec::new());
        json.for_each(|item| {
            items.push(item.to_value());
            Ok(())
        })?;
        Ok((items, json.finish()?))
    }

    #[test]
    fn names_that_were_not_escaped_are_kept_as_written() {
        for name in [
            r#"say "hi" twice"#,
            r#"f("a", "b")"#,
            r#"d["k"]"#,
            r#"5" disk"#,
            r"C:\temp\x.py",
            r"C:\dir\",
            "a\nb",
        ] {
            let text = format!(r#"[{{"name": "{name}", "ts": 1}},{{"name": "next"}}]"#);
            let (items, damage) = read(text.as_bytes()).unwrap();
            assert_eq!(items, [json!({"name": name, "ts": 1}), json!({"name": "next"})]);
            assert_eq!((damage.repaired.count, damage.skipped.count), (1, 0), "{name}");
        }
        assert_eq!(read(b"[\"caf\xe9\"]").unwrap().0, ["café"]);
    }

    #[test]
    fn a_damaged_record_costs_only_itself() {
        for bad in [
            r#"{"name": "f({"a": 1})"}"#,
            r#"{"name": "x", "args": {"name": @}}"#,
            "{\"name\": \"\0\0",
            r#"{"ts": 1"#,
        ] {
            let (items, damage) = read(format!(r#"[{{"ph": 1}}, {bad}, {{"ph": 2}}]"#).as_bytes()).unwrap();
            assert_eq!(items, [json!({"ph": 1}), json!({"ph": 2})], "{bad}");
            assert_eq!((damage.skipped.count, damage.cut_at), (1, None), "{bad}");
        }
    }

    fn any_value() -> impl Strategy<Value = Value> {
        let leaf = prop_oneof![
            any::<i64>().prop_map(Value::from),
            "[\"\\\\:,}\\]{ é\na]{0,12}".prop_map(Value::from)
        ];
        leaf.prop_recursive(4, 24, 4, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
                prop::collection::btree_map("[a-z :,]{0,4}", inner, 0..4).prop_map(Value::from_iter),
            ]
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn sound_json_reads_as_it_is_and_a_cut_keeps_what_is_whole(
            items in prop::collection::vec(any_value(), 0..6),
            cut in any::<prop::sample::Index>(),
        ) {
            for text in [serde_json::to_vec(&items).unwrap(), serde_json::to_vec_pretty(&items).unwrap()] {
                let (found, damage) = read(&text).unwrap();
                prop_assert_eq!(&found, &items);
                prop_assert_eq!((damage.repaired.count, damage.skipped.count, damage.cut_at), (0, 0, None));
                prop_assert!(items.starts_with(&read(&text[..cut.index(text.len())]).unwrap().0));
            }
        }
    }
}
