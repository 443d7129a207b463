//! Reading a scanned value. Whatever is missing or of another type reads as nothing.

use std::borrow::Cow;

use serde_json::Value;

use super::number::scaled;
use super::tokens::{Kind, Token};

#[derive(Clone, Copy, Default)]
pub struct Node<'a> {
    bytes: &'a [u8],
    /// Its own and those inside it; none for a value that is missing.
    tokens: &'a [Token],
}

/// Bytes that are not UTF-8 were most likely saved on Windows.
fn decode(bytes: &[u8]) -> Cow<'_, str> {
    str::from_utf8(bytes)
        .map_or_else(|_| encoding_rs::WINDOWS_1252.decode_without_bom_handling(bytes).0, Cow::from)
}

impl<'a> Node<'a> {
    pub(super) fn new(bytes: &'a [u8], tokens: &'a [Token]) -> Self {
        Self { bytes, tokens }
    }

    fn kind(self) -> Option<Kind> {
        Some(self.tokens.first()?.kind)
    }

    /// As it stands in the file, without its quotes.
    pub fn raw(self) -> &'a [u8] {
        self.tokens.first().map_or(&[], |token| &self.bytes[token.start as usize..token.end as usize])
    }

    pub fn exists(self) -> bool {
        self.kind().is_some_and(|kind| kind != Kind::Bare || !matches!(self.raw(), b"" | b"null"))
    }

    fn children(self, kind: Kind) -> impl Iterator<Item = Self> {
        let mut rest = if self.kind() == Some(kind) { &self.tokens[1..] } else { &[] };
        std::iter::from_fn(move || {
            let tokens = rest.split_off(..rest.first()?.length as usize)?;
            Some(Self { tokens, ..self })
        })
    }

    pub fn items(self) -> impl Iterator<Item = Self> {
        self.children(Kind::Array)
    }

    pub fn fields(self) -> impl Iterator<Item = (&'a [u8], Self)> {
        let mut children = self.children(Kind::Object);
        std::iter::from_fn(move || Some((children.next()?.raw(), children.next()?)))
    }

    pub fn get(self, key: &str) -> Self {
        self.fields().find(|&(name, _)| name == key.as_bytes()).map(|(_, value)| value).unwrap_or_default()
    }

    pub fn or(self, other: Self) -> Self {
        if self.exists() { self } else { other }
    }

    /// A string, or a number as it was written.
    pub fn text(self) -> Option<Cow<'a, str>> {
        match self.kind().filter(|_| self.exists())? {
            Kind::Verbatim | Kind::Bare => Some(decode(self.raw())),
            Kind::Escaped => {
                let text = decode(self.raw());
                Some(serde_json::from_str(&format!("\"{text}\"")).map_or(text, Cow::Owned))
            }
            Kind::Object | Kind::Array => None,
        }
    }

    /// From a number or a string.
    pub fn int<T: TryFrom<i64>>(self) -> Option<T> {
        scaled(self.raw().trim_ascii(), 0)?.try_into().ok()
    }

    /// One that may use all 64 bits, or be written in hexadecimal.
    pub fn address(self) -> Option<i64> {
        let text = str::from_utf8(self.raw()).ok()?;
        let unsigned =
            text.strip_prefix("0x").map_or_else(|| text.parse(), |hex| u64::from_str_radix(hex, 16));
        unsigned.map(u64::cast_signed).ok().or_else(|| self.int())
    }

    pub fn microseconds_as_ns(self) -> Option<i64> {
        scaled(self.raw().trim_ascii(), 3)
    }

    pub fn to_value(self) -> Value {
        match self.kind() {
            Some(Kind::Object) => self.fields().map(|(key, value)| (decode(key), value.to_value())).collect(),
            Some(Kind::Array) => self.items().map(Self::to_value).collect(),
            Some(Kind::Verbatim | Kind::Escaped) => self.text().into(),
            Some(Kind::Bare) | None => serde_json::from_slice(self.raw()).unwrap_or_default(),
        }
    }
}
