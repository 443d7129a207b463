//! Lays out a column of 64-bit numbers as all their first bytes, then all their second bytes, and so on.
//! As they are, zstd finds one short match for every number, which is slow to write and to read.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{Array, ArrayRef, Int64Array, RecordBatch};
use arrow_buffer::Buffer;

fn with_values(batch: &RecordBatch, change: impl Fn(&Int64Array) -> Buffer) -> Vec<ArrayRef> {
    let column = |column: &ArrayRef| match column.as_primitive_opt::<Int64Type>() {
        Some(numbers) if numbers.null_count() < numbers.len() => {
            Arc::new(Int64Array::new(change(numbers).into(), numbers.nulls().cloned())) as ArrayRef
        }
        _ => column.clone(),
    };
    batch.columns().iter().map(column).collect()
}

pub fn split(batch: &RecordBatch) -> Vec<ArrayRef> {
    with_values(batch, |numbers| {
        let count = numbers.len();
        let mut bytes = arrow_buffer::MutableBuffer::from_len_zeroed(8 * count);
        let mut rest = bytes.as_slice_mut();
        let mut planes: [_; 8] =
            std::array::from_fn(|_| rest.split_off_mut(..count).unwrap_or_default().as_chunks_mut::<8>());
        let (blocks, last) = numbers.values().as_chunks::<8>();
        for (at, block) in blocks.iter().enumerate() {
            for (plane, word) in planes.iter_mut().zip(transposed(block.map(i64::cast_unsigned))) {
                plane.0[at] = word.to_le_bytes();
            }
        }
        for (at, number) in last.iter().enumerate() {
            planes.iter_mut().zip(number.to_le_bytes()).for_each(|(plane, byte)| plane.1[at] = byte);
        }
        bytes.into()
    })
}

/// Of eight words, as a square of bytes. A byte at a time is not vectorised, and takes several times as long.
#[inline(always)]
fn transposed(mut words: [u64; 8]) -> [u64; 8] {
    for (apart, mask) in [(1, 0x00ff_00ff_00ff_00ff), (2, 0x0000_ffff_0000_ffff), (4, 0x0000_0000_ffff_ffff)]
    {
        for pair in 0..4 {
            let low = pair / apart * 2 * apart + pair % apart;
            let swapped = (words[low] >> (8 * apart) ^ words[low + apart]) & mask;
            words[low] ^= swapped << (8 * apart);
            words[low + apart] ^= swapped;
        }
    }
    words
}

pub fn append_joined(joined: &mut Vec<i64>, bytes: &[u8], count: usize) {
    let planes: [_; 8] = std::array::from_fn(|place| bytes[place * count..][..count].as_chunks::<8>());
    joined.reserve(count);
    for block in 0..count / 8 {
        let mut words = [0; 8];
        for (word, plane) in words.iter_mut().zip(&planes) {
            *word = u64::from_le_bytes(plane.0[block]);
        }
        joined.extend_from_slice(&transposed(words).map(u64::cast_signed));
    }
    joined.extend((0..count % 8).map(|at| i64::from_le_bytes(planes.map(|(_, rest)| rest[at]))));
}

pub fn join(batch: &RecordBatch) -> Vec<ArrayRef> {
    with_values(batch, |numbers| {
        let mut joined = Vec::new();
        append_joined(&mut joined, numbers.values().inner(), numbers.len());
        Buffer::from_vec(joined)
    })
}

#[test]
fn the_first_bytes_come_first() {
    let numbers = (0..19).map(|at| i64::from_le_bytes(std::array::from_fn(|place| (19 * place + at) as u8)));
    let column = Arc::new(Int64Array::from_iter_values(numbers)) as ArrayRef;
    let split = split(&RecordBatch::try_from_iter([("n", column)]).unwrap());
    assert_eq!(split[0].as_primitive::<Int64Type>().values().inner().as_slice(), Vec::from_iter(0..152));
}

#[test]
fn every_length_comes_back() {
    for count in 1..40 {
        let numbers =
            (0..count).map(|at: i64| (at % 7 != 3).then(|| (at - 20).wrapping_mul(0x0123_4567_89ab_cdef)));
        let batch = RecordBatch::try_from_iter([("n", Arc::new(Int64Array::from_iter(numbers)) as ArrayRef)])
            .unwrap();
        assert_eq!(join(&RecordBatch::try_new(batch.schema(), split(&batch)).unwrap()), batch.columns());
    }
}
