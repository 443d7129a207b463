//! 64-bit little-endian ELF, the form of both host and device binaries.

use std::ops::Range;

use object::LittleEndian as LE;
use object::elf::{FileHeader64, SectionHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};

use crate::Problem;
use crate::fields;

pub const MAGIC: &[u8] = b"\x7fELF";
pub const SECTION_TABLE_FIELD: usize = std::mem::offset_of!(Header, e_shoff);

pub type Header = FileHeader64<LE>;
pub type Section = SectionHeader64<LE>;

pub fn header(bytes: &[u8]) -> Result<&Header, Problem> {
    match Header::parse(bytes) {
        Ok(header) if header.is_little_endian() => Ok(header),
        _ if !bytes.starts_with(MAGIC) => Err(Problem::new(0, "this is not ELF")),
        _ if bytes.len() < size_of::<Header>() => Err(Problem::new(0, "the ELF header is cut off")),
        _ => Err(Problem::new(MAGIC.len(), "only 64-bit little-endian ELF is read")),
    }
}

pub struct Elf<'a> {
    pub bytes: &'a [u8],
    pub sections: &'a [Section],
    names: &'a [u8],
}

impl<'a> Elf<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Problem> {
        let header = header(bytes)?;
        let damaged = |what| Problem::new(SECTION_TABLE_FIELD, format!("the ELF {what} cut off or damaged"));
        let sections = header.section_headers(LE, bytes).map_err(|_| damaged("section table is"))?;
        if sections.is_empty() {
            return Ok(Self { bytes, sections, names: &[] });
        }
        let names = header
            .shstrndx(LE, bytes)
            .ok()
            .and_then(|index| sections.get(index as usize)?.data(LE, bytes).ok());
        Ok(Self { bytes, sections, names: names.ok_or_else(|| damaged("section names are"))? })
    }

    /// End `prefix` with a NUL to match a whole name.
    fn name_starts_with(&self, section: &Section, prefix: &[u8]) -> bool {
        self.names.get(section.sh_name(LE) as usize..).is_some_and(|name| name.starts_with(prefix))
    }

    /// Cut to `max_bytes`.
    pub fn name(&self, section: &Section, max_bytes: usize) -> &'a [u8] {
        let tail = self.names.get(section.sh_name(LE) as usize..).unwrap_or_default();
        &tail[..tail.iter().take(max_bytes).take_while(|&&byte| byte != 0).count()]
    }

    pub fn named(&self, prefix: &[u8]) -> impl Iterator<Item = &'a Section> {
        self.sections.iter().filter(move |section| self.name_starts_with(section, prefix))
    }

    pub fn data(&self, section: &Section) -> Result<&'a [u8], Problem> {
        let cut_off =
            |_| Problem::new(range(section).start.min(self.bytes.len()), "an ELF section is cut off");
        section.data(LE, self.bytes).map_err(cut_off)
    }
}

/// Where a section says that it lies, which may be past the end.
pub fn range(section: &Section) -> Range<usize> {
    let (offset, size) = section.file_range(LE).unwrap_or_default();
    fields::length(offset)..fields::length(offset.saturating_add(size))
}

pub enum Length {
    Exactly(usize),
    /// The headers that tell are within this many bytes, which is more than were given.
    AtLeast(usize),
    Unknown,
}

impl Length {
    /// All of `data`, unless its length is known to be less.
    pub fn trim(self, data: &[u8]) -> &[u8] {
        match self {
            Self::Exactly(length) => &data[..length.min(data.len())],
            _ => data,
        }
    }
}

/// Up to the end of its last table, section or segment.
pub fn length(prefix: &[u8]) -> Length {
    let (header, end) = match (header(prefix), length_by_sections(prefix, |_| true)) {
        (Ok(header), Length::Exactly(end)) => (header, end),
        (_, length) => return length,
    };
    match header.program_headers(LE, prefix) {
        Ok(segments) => {
            let stored = segments.iter().map(|segment| segment.file_range(LE)).filter(|&(_, size)| size > 0);
            Length::Exactly(
                stored
                    .map(|(offset, size)| fields::length(offset.saturating_add(size)))
                    .fold(end, usize::max),
            )
        }
        Err(_) if end > prefix.len() => Length::AtLeast(end),
        Err(_) => Length::Unknown,
    }
}

/// Up to the end of its last table, or section that takes room in the file.
pub fn length_by_sections(prefix: &[u8], is_stored: fn(&Section) -> bool) -> Length {
    let header = match header(prefix) {
        Ok(header) => header,
        _ if prefix.len() < size_of::<Header>() => return Length::AtLeast(size_of::<Header>()),
        _ => return Length::Unknown,
    };
    let end = |offset: u64, count: u32, each: u16| {
        fields::length(offset.saturating_add(u64::from(count) * u64::from(each)))
    };
    // A count that does not fit the header is in the first section's.
    let section_count = header.shnum(LE, prefix).unwrap_or(1);
    let section_table_end = end(header.e_shoff(LE), section_count, header.e_shentsize(LE));
    if section_table_end > prefix.len() {
        return Length::AtLeast(section_table_end);
    }
    let (Ok(sections), Ok(segment_count)) = (header.section_headers(LE, prefix), header.phnum(LE, prefix))
    else {
        return Length::Unknown;
    };
    let segment_table_end = end(header.e_phoff(LE), segment_count, header.e_phentsize(LE));
    let tables_end = size_of::<Header>().max(section_table_end).max(segment_table_end);
    let stored = sections.iter().filter(|section| section.sh_size(LE) > 0 && is_stored(section));
    Length::Exactly(stored.map(|section| range(section).end).fold(tables_end, usize::max))
}
