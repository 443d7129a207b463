//! An input is requests, each after its length. Their rows are not compressed, or no change would get past zstd.

use gputrace_proto::{Batch, PushRequest, Sender, TableRows, Trigger, VERSION, reason};
use gputrace_schema::{GapRow, KernelRow, ProcessRow, RangeRow, Rows, StepRow, SummaryRow, ipc};
use prost::Message;

pub fn check(mut bytes: &[u8]) {
    gputrace_aggregator::fuzz::store(std::iter::from_fn(|| {
        let mut request = PushRequest::decode_length_delimited(&mut bytes).ok()?;
        for frame in request.batch.iter_mut().flat_map(|batch| &mut batch.tables) {
            // A sound stream's length is a multiple of 8, so one spare byte asks for a single frame.
            let rows = match frame.rows.len() % 8 == 1 {
                true => zstd::bulk::compress(&frame.rows[..frame.rows.len() - 1], 1).ok(),
                false => ipc::compress(&frame.rows).ok(),
            };
            frame.rows = rows.expect("any bytes compress").into();
        }
        Some(request)
    }));
}

fn request(process: u8, seq: u64, tables: Vec<TableRows>) -> Vec<u8> {
    let sender = Sender {
        process: format!("{process:032x}"),
        job: "job".into(),
        rank: Some(0),
        world_size: Some(2),
        coordinator: "head:1".into(),
        ..Sender::default()
    };
    let trigger = Some(Trigger { reason: reason::STALL.into(), ..Trigger::default() });
    let batch = Batch { seq, rows_sealed: 9 * seq, tables, trigger, window_ns: 1, ..Batch::default() };
    PushRequest { version: VERSION, sender: Some(sender), batch: Some(batch), urgent: false }
        .encode_length_delimited_to_vec()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut rows = Rows::default();
    for (at, name) in [(3, "one"), (1, "other"), (2, "one")] {
        rows.push(&KernelRow { start_ns: Some(at), name, device: Some(0), ..KernelRow::default() });
        rows.push(&RangeRow { start_ns: Some(at).filter(|&at| at > 1), name, ..RangeRow::default() });
        rows.push(&StepRow { step: at, ..StepRow::default() });
        rows.push(&SummaryRow { count: Some(at), ..SummaryRow::default() });
        rows.push(&GapRow { reason: "dropped", count: Some(at), ..GapRow::default() });
        rows.push(&ProcessRow { host: Some(name), ..ProcessRow::default() });
    }
    let seed = |(table, rows): (gputrace_schema::Table, _)| {
        let plain = zstd::decode_all(&*ipc::encode(&rows).expect("rows")).expect("a frame");
        [[&*plain, &[0]].concat(), plain].map(|rows| {
            let frame = TableRows { table: table.name().into(), rows: rows.into() };
            [request(1, 1, vec![frame]), request(1, 3, Vec::new()), request(2, 1, Vec::new())].concat()
        })
    };
    rows.finish().flat_map(seed).collect()
}
