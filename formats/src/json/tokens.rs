//! Splits one value into a flat list of tokens, and gets past the defects that traces are known for.

pub const MAX_DEPTH: usize = 64;
pub const MAX_STRING_BYTES: usize = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Object,
    Array,
    /// A string whose bytes are its text.
    Verbatim,
    Escaped,
    /// A number, `null`, `true`, `false`, or a word such as `NaN`.
    Bare,
}

#[derive(Clone, Copy, Debug)]
pub struct Token {
    pub kind: Kind,
    pub start: u32,
    pub end: u32,
    /// How many tokens it takes, with those inside it.
    pub length: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    NeedsMore,
    Damaged,
    TooDeep,
    StringTooLong,
}

/// Where a value stands, which says what may follow a closing quote.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Key,
    Field,
    Item,
}

pub struct Scanned {
    pub length: usize,
    pub is_repaired: bool,
}

pub fn scan(bytes: &[u8], place: Place, depth: usize, tokens: &mut Vec<Token>) -> Result<Scanned, Stop> {
    tokens.clear();
    let mut scanner = Scanner { bytes, at: 0, tokens, is_repaired: false };
    scanner.value(place, depth)?;
    let (length, is_repaired) = (scanner.at, scanner.is_repaired);
    Ok(Scanned { length, is_repaired })
}

struct Scanner<'a> {
    bytes: &'a [u8],
    at: usize,
    tokens: &'a mut Vec<Token>,
    is_repaired: bool,
}

/// The next quote, backslash or control character, eight bytes at a time.
#[inline]
fn find_special(bytes: &[u8]) -> Option<usize> {
    const ONES: u64 = u64::MAX / 255;
    let below = |word: u64, limit: u8| word.wrapping_sub(ONES * u64::from(limit)) & !word & ONES << 7;
    let (words, rest) = bytes.as_chunks();
    for (index, word) in words.iter().map(|word| u64::from_le_bytes(*word)).enumerate() {
        let equals = |byte: u8| below(word ^ (ONES * u64::from(byte)), 1);
        let found = equals(b'"') | equals(b'\\') | below(word, b' ');
        if found != 0 {
            return Some(index * 8 + found.trailing_zeros() as usize / 8);
        }
    }
    rest.iter().position(|byte| matches!(byte, b'"' | b'\\' | ..b' ')).map(|at| words.len() * 8 + at)
}

impl Scanner<'_> {
    /// The first byte from `at` that is not white space, and its place.
    #[inline]
    fn solid(&self, mut at: usize) -> Result<(u8, usize), Stop> {
        loop {
            match *self.bytes.get(at).ok_or(Stop::NeedsMore)? {
                b' ' | b'\n' | b'\r' | b'\t' => at += 1,
                byte => return Ok((byte, at)),
            }
        }
    }

    #[inline]
    fn peek(&mut self) -> Result<u8, Stop> {
        let (byte, at) = self.solid(self.at)?;
        self.at = at;
        Ok(byte)
    }

    #[inline]
    fn push(&mut self, kind: Kind, start: usize, end: usize) {
        self.tokens.push(Token { kind, start: start as u32, end: end as u32, length: 1 });
    }

    #[inline]
    fn value(&mut self, place: Place, depth: usize) -> Result<(), Stop> {
        match self.peek()? {
            b'"' => self.string(place),
            _ if place == Place::Key => Err(Stop::Damaged),
            // Kineto writes an empty string as nothing at all.
            b',' | b'}' if place == Place::Field => {
                self.is_repaired = true;
                self.push(Kind::Bare, self.at, self.at);
                Ok(())
            }
            b'{' => self.container(Kind::Object, depth),
            b'[' => self.container(Kind::Array, depth),
            _ => {
                let is_bare = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'-' | b'+');
                let length =
                    self.bytes[self.at..].iter().position(|byte| !is_bare(byte)).ok_or(Stop::NeedsMore)?;
                if length == 0 {
                    return Err(Stop::Damaged);
                }
                self.push(Kind::Bare, self.at, self.at + length);
                self.at += length;
                Ok(())
            }
        }
    }

    fn container(&mut self, kind: Kind, depth: usize) -> Result<(), Stop> {
        if depth >= MAX_DEPTH {
            return Err(Stop::TooDeep);
        }
        let (first, close) = (self.tokens.len(), if kind == Kind::Object { b'}' } else { b']' });
        self.push(kind, self.at, 0);
        self.at += 1;
        while self.peek()? != close {
            if kind == Kind::Object {
                self.value(Place::Key, depth)?;
                self.at = self.solid(self.at)?.1 + 1;
            }
            self.value(if kind == Kind::Object { Place::Field } else { Place::Item }, depth + 1)?;
            match self.peek()? {
                b',' => self.at += 1,
                byte if byte != close => return Err(Stop::Damaged),
                _ => {}
            }
        }
        self.at += 1;
        (self.tokens[first].end, self.tokens[first].length) =
            (self.at as u32, (self.tokens.len() - first) as u32);
        Ok(())
    }

    #[inline]
    fn string(&mut self, place: Place) -> Result<(), Stop> {
        let start = self.at + 1;
        let (kind, end) = match self.string_end(start, place, true) {
            // A path that ends in a backslash seems to escape its closing quote.
            Err(Stop::Damaged) => self.string_end(start, place, false)?,
            found => found?,
        };
        self.push(kind, start, end);
        self.at = end + 1;
        Ok(())
    }

    /// A string with one defect was never escaped, so none of its backslashes is taken for an escape.
    #[inline]
    fn string_end(&mut self, start: usize, place: Place, has_escapes: bool) -> Result<(Kind, usize), Stop> {
        let (mut at, mut kind, mut is_raw) = (start, Kind::Verbatim, false);
        loop {
            let found = find_special(&self.bytes[at..]);
            at += found.unwrap_or(self.bytes.len() - at);
            if at - start > MAX_STRING_BYTES {
                return Err(Stop::StringTooLong);
            }
            match self.bytes[at..] {
                [] | [b'\\'] => return Err(Stop::NeedsMore),
                [b'"', ..] if self.closes(at, place, is_raw)? => {
                    self.is_repaired |= is_raw;
                    return Ok((if is_raw { Kind::Verbatim } else { kind }, at));
                }
                // The end of a key: this has run on into other fields.
                [b'"', ..] if place == Place::Key || self.solid(at + 1)?.0 == b':' => {
                    return Err(Stop::Damaged);
                }
                [b'\\', b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't' | b'u', ..] if has_escapes => {
                    (at, kind) = (at + 2, Kind::Escaped);
                }
                [0, ..] => return Err(Stop::Damaged),
                _ => (at, is_raw) = (at + 1, true),
            }
        }
    }

    #[inline]
    fn closes(&self, quote: usize, place: Place, is_raw: bool) -> Result<bool, Stop> {
        let (next, at) = self.solid(quote + 1)?;
        Ok(match (place, next) {
            (Place::Key, b':') | (Place::Item, b',' | b']') | (Place::Field, b'}') => true,
            (Place::Field, b',') => match self.solid(at + 1)? {
                (b'"', key) if is_raw => {
                    let length = memchr::memchr(b'"', &self.bytes[key + 1..]).ok_or(Stop::NeedsMore)?;
                    self.solid(key + length + 2)?.0 == b':'
                }
                (byte, _) => matches!(byte, b'"' | b'}'),
            },
            _ => false,
        })
    }
}
