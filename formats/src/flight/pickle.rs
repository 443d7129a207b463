//! Reads the plain data in a pickle. Nothing is imported, called or built: an opcode that would do so
//! is refused.

use serde_json::Value;

use crate::{Error, Result};

const MAX_DEPTH: usize = 64;
const MAX_OBJECTS: usize = 8 << 20;

/// Objects refer to each other by index, so that sharing and cycles cost nothing here.
enum Object<'a> {
    Plain(Value),
    Text(&'a [u8]),
    List(Vec<usize>),
    /// Keys and values in turn.
    Dict(Vec<usize>),
}

enum Halt {
    Damaged,
    Refused(Error),
}

#[derive(Default)]
pub struct Pickle<'a> {
    rest: &'a [u8],
    objects: Vec<Object<'a>>,
    stack: Vec<usize>,
    marks: Vec<usize>,
    memo: foldhash::HashMap<u64, usize>,
    /// Where reading had to stop, if before the end.
    pub cut_at: Option<usize>,
}

#[derive(Clone, Copy)]
pub struct Item<'a>(&'a Pickle<'a>, usize);

impl<'a> Pickle<'a> {
    pub fn read(bytes: &'a [u8]) -> Result<Self> {
        let mut pickle = Self { rest: bytes, ..Self::default() };
        loop {
            let offset = bytes.len() - pickle.rest.len();
            match pickle.execute() {
                Ok(true) => {}
                Ok(false) => return Ok(pickle),
                Err(Halt::Refused(error)) => return Err(error),
                Err(Halt::Damaged) => {
                    pickle.cut_at = Some(offset);
                    pickle.close_open_containers();
                    return Ok(pickle);
                }
            }
        }
    }

    pub fn root(&'a self) -> Option<Item<'a>> {
        Some(Item(self, *self.stack.first()?))
    }

    fn take(&mut self, count: u64) -> std::result::Result<&'a [u8], Halt> {
        self.rest.split_off(..count as usize).ok_or(Halt::Damaged)
    }

    fn unsigned(&mut self, width: u64) -> std::result::Result<u64, Halt> {
        Ok(self.take(width)?.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    fn signed(&mut self, width: u64) -> std::result::Result<Object<'a>, Halt> {
        let bytes = self.take(width)?;
        let sign = -i128::from(bytes.last().is_some_and(|last| last & 0x80 != 0));
        let number =
            (width <= 16).then(|| bytes.iter().rfold(sign, |number, &byte| number << 8 | i128::from(byte)));
        Ok(Object::Plain(number.and_then(|number| i64::try_from(number).ok()).into()))
    }

    fn text(&mut self, length_width: u64) -> std::result::Result<Object<'a>, Halt> {
        self.unsigned(length_width).and_then(|length| self.take(length)).map(Object::Text)
    }

    /// The last `count` items of the stack, or with none those since the last mark.
    fn pop(&mut self, count: Option<usize>) -> std::result::Result<Vec<usize>, Halt> {
        let from = count.map_or_else(|| self.marks.pop(), |count| self.stack.len().checked_sub(count));
        Ok(self.stack.split_off(from.filter(|&from| from <= self.stack.len()).ok_or(Halt::Damaged)?))
    }

    fn extend(&mut self, count: Option<usize>) -> std::result::Result<(), Halt> {
        let mut more = self.pop(count)?;
        match self.stack.last().map(|&top| &mut self.objects[top]) {
            Some(Object::List(items)) => items.append(&mut more),
            Some(Object::Dict(items)) => items.extend(&more[..more.len() & !1]),
            _ => return Err(Halt::Damaged),
        }
        Ok(())
    }

    /// What a cut left on the stack belongs to the containers below it.
    fn close_open_containers(&mut self) {
        while !self.marks.is_empty() {
            let _ = self.extend(None);
        }
    }

    /// False at the end.
    fn execute(&mut self) -> std::result::Result<bool, Halt> {
        if self.objects.len() + self.stack.len() + self.marks.len() + self.memo.len() > MAX_OBJECTS {
            return Err(Halt::Refused(Error::PastLimit(format!(
                "a pickle may have at most {MAX_OBJECTS} objects"
            ))));
        }
        let opcode = self.take(1)?[0];
        if let Some(object) = self.object(opcode)? {
            self.stack.push(self.objects.len());
            self.objects.push(object);
            return Ok(true);
        }
        let width = if matches!(opcode, b'q' | b'h' | 0x80) { 1 } else { 4 };
        match opcode {
            b'.' => return Ok(false),
            0x80 => drop(self.take(width)?),
            0x95 => drop(self.take(8)?),
            b'(' => self.marks.push(self.stack.len()),
            b'a' => self.extend(Some(1))?,
            b's' => self.extend(Some(2))?,
            b'e' | b'u' | 0x90 => self.extend(None)?,
            b'q' | b'r' | 0x94 => {
                let key = if opcode == 0x94 { self.memo.len() as u64 } else { self.unsigned(width)? };
                self.memo.insert(key, *self.stack.last().ok_or(Halt::Damaged)?);
            }
            b'h' | b'j' => {
                let key = self.unsigned(width)?;
                self.stack.push(*self.memo.get(&key).ok_or(Halt::Damaged)?);
            }
            b'c' | b'i' | b'o' | b'b' | b'R' | b'P' | b'Q' | 0x81..=0x84 | 0x92 | 0x93 => {
                let kind =
                    "a pickle that would run code, which no Flight Recorder dump does; nothing was run";
                return Err(Halt::Refused(Error::OtherKind(kind.into())));
            }
            _ => return Err(Halt::Damaged),
        }
        Ok(true)
    }

    /// The object that an opcode makes, if it makes one.
    fn object(&mut self, opcode: u8) -> std::result::Result<Option<Object<'a>>, Halt> {
        Ok(Some(match opcode {
            b'N' => Object::Plain(Value::Null),
            0x88 | 0x89 => Object::Plain((opcode == 0x88).into()),
            b'K' => Object::Plain(self.unsigned(1)?.into()),
            b'M' => Object::Plain(self.unsigned(2)?.into()),
            b'J' => self.signed(4)?,
            0x8a => self.unsigned(1).and_then(|width| self.signed(width))?,
            b'G' => Object::Plain(f64::from_bits(self.unsigned(8)?.swap_bytes()).into()),
            0x8c | b'U' | b'C' => self.text(1)?,
            b'X' | b'T' | b'B' => self.text(4)?,
            0x8d | 0x8e => self.text(8)?,
            b']' | b')' | 0x8f => Object::List(Vec::new()),
            b'}' => Object::Dict(Vec::new()),
            b't' | b'l' | 0x91 => Object::List(self.pop(None)?),
            0x85..=0x87 => Object::List(self.pop(Some(usize::from(opcode - 0x84)))?),
            _ => return Ok(None),
        }))
    }
}

impl<'a> Item<'a> {
    pub fn items(self) -> impl Iterator<Item = Self> {
        let items = if let Object::List(items) = &self.0.objects[self.1] { &items[..] } else { &[] };
        items.iter().map(move |&item| Self(self.0, item))
    }

    pub fn fields(self) -> impl Iterator<Item = (String, Self)> {
        let items = if let Object::Dict(items) = &self.0.objects[self.1] { &items[..] } else { &[] };
        items.chunks_exact(2).map(move |pair| {
            let key = match &self.0.objects[pair[0]] {
                Object::Text(text) => String::from_utf8_lossy(&text[..text.len().min(256)]).into(),
                Object::Plain(value) => value.to_string(),
                _ => String::new(),
            };
            (key, Self(self.0, pair[1]))
        })
    }

    /// The text under a key of a small dictionary.
    pub fn text_of(self, key: &str) -> Option<&'a str> {
        let text = |at: usize| if let Object::Text(text) = self.0.objects[at] { Some(text) } else { None };
        let Object::Dict(items) = &self.0.objects[self.1] else { return None };
        let found =
            text(items.chunks_exact(2).take(8).find(|pair| text(pair[0]) == Some(key.as_bytes()))?[1])?;
        str::from_utf8(found.get(..found.len().min(4096))?).ok()
    }

    /// `room` counts down in bytes, since a few shared objects can stand for very many.
    pub fn to_value(self, depth: usize, room: &mut usize) -> Result<Value> {
        let object = &self.0.objects[self.1];
        let cost = 64 + if let Object::Text(text) = object { text.len() } else { 0 };
        *room = room
            .checked_sub(cost)
            .ok_or_else(|| Error::PastLimit("its shared objects expand past the limit".into()))?;
        if depth >= MAX_DEPTH {
            return Err(Error::PastLimit(format!("it nests over {MAX_DEPTH} deep, which is the limit")));
        }
        match object {
            Object::Plain(value) => Ok(value.clone()),
            Object::Text(text) => Ok(String::from_utf8_lossy(text).into()),
            Object::List(_) => self.items().map(|item| item.to_value(depth + 1, room)).collect(),
            Object::Dict(_) => {
                self.fields().map(|(key, item)| Ok((key, item.to_value(depth + 1, room)?))).collect()
            }
        }
    }
}
