use gputrace_schema::classify::Category;
use gputrace_schema::ipc::Received;
use gputrace_schema::{
    DeviceTime, HeartbeatRow, RangeRow, Row, Rows, Sample, SummaryKind, SummaryRow, Table, Window, ipc,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn closed(window: Window) -> arrow_array::RecordBatch {
    let mut rows = Rows::default();
    window.close(1, &mut rows);
    rows.finish().next().unwrap().1
}

fn range_sample(name: &str, duration_ns: i64) -> Sample<'_> {
    Sample::of(SummaryKind::Range, name, Some(duration_ns))
}

fn receive(table: Table, bytes: &[u8]) -> Result<Received, ipc::IpcError> {
    ipc::Frames::of(bytes)?.receive(table)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn totals_are_exact_and_quantiles_within_seven_percent(
        mut durations in vec((0..40u32, any::<u32>()).prop_map(|(bits, value)| i64::from(value) % (1 << bits)), 1..200),
    ) {
        let mut window = Window::default();
        durations.iter().for_each(|&duration| window.add(range_sample("a", duration)));
        let batch = closed(window);
        let row = SummaryRow::read(&batch).unwrap().next().unwrap();
        durations.sort();
        prop_assert_eq!((row.count, row.total_ns), (Some(durations.len() as i64), Some(durations.iter().sum())));
        for (percent, found) in [(50, row.p50_ns), (90, row.p90_ns), (99, row.p99_ns)] {
            let exact = durations[(durations.len() * percent).div_ceil(100) - 1];
            prop_assert!((found.unwrap() - exact).abs() * 100 <= exact * 7, "{:?} for {}", found, exact);
        }
    }

    #[test]
    fn device_time_counts_overlaps_once(work in vec((0..200i64, 0..30i64, 0..3usize), 1..40)) {
        let categories = [Some(Category::Compute), Some(Category::Communication), None];
        let (mut window, mut seen) = (Window::default(), DeviceTime::default());
        for &(start, length, class) in &work {
            window.cover(&mut seen, 0, categories[class], start, start + length);
        }
        let batch = closed(window);
        let totals: Vec<_> = SummaryRow::read(&batch).unwrap().map(|row| (row.name, row.total_ns.unwrap())).collect();
        let covered = |classes: &[usize]| {
            let busy_at = |now: &i64| work.iter().any(|(start, length, class)| classes.contains(class) && (*start..start + length).contains(now));
            (0..230).filter(busy_at).count() as i64
        };
        let expected = [("compute", &[0][..]), ("communication", &[1]), ("kernel", &[0, 1]), ("busy", &[0, 1, 2])];
        prop_assert_eq!(totals, expected.map(|(name, classes)| (name, covered(classes))));
    }

    #[test]
    fn device_time_of_any_times_stops_at_the_largest_number(work in vec(any::<(i64, i64)>(), 1..6)) {
        let (mut window, mut seen) = (Window::default(), DeviceTime::default());
        work.iter().for_each(|&(start, end)| window.cover(&mut seen, 0, None, start, end));
        let batch = closed(window);
        let busy = SummaryRow::read(&batch).unwrap().find(|row| row.name == "busy").unwrap();
        let mut edges: Vec<_> = work.iter().flat_map(|&(start, end)| [start, end]).collect();
        edges.sort();
        let pieces = edges.windows(2).filter(|piece| work.iter().any(|&(start, end)| (start..end).contains(&piece[0])));
        let exact: u64 = pieces.map(|piece| piece[1].abs_diff(piece[0])).sum();
        prop_assert_eq!(busy.total_ns, Some(exact.try_into().unwrap_or(i64::MAX)));
    }

    #[test]
    fn small_tables_are_read_as_arrow_reads_them_even_when_damaged(
        beats in vec((any::<i64>(), any::<Option<bool>>(), any::<Option<i32>>(), prop::option::of("[aé]{0,3}")), 1..20),
        damage in vec((any::<prop::sample::Index>(), any::<u8>()), 40),
    ) {
        let mut rows = Rows::default();
        for (time_ns, stalled, open, attrs) in &beats {
            rows.push(&HeartbeatRow { time_ns: *time_ns, stalled: *stalled, open: *open, attrs: attrs.as_deref(), ..HeartbeatRow::default() });
        }
        let frame = ipc::encode(&rows.finish().next().unwrap().1).unwrap();
        prop_assert!(matches!(receive(Table::Heartbeats, &frame), Ok(Received::Small(_))));
        let damaged = damage.into_iter().map(|(place, byte)| {
            let mut stream = zstd::bulk::decompress(&frame, 1 << 20).unwrap();
            *place.get_mut(&mut stream) = byte;
            ipc::compress(&stream).unwrap()
        });
        for frame in damaged.chain([frame.clone()]) {
            let Ok(small @ Received::Small(_)) = receive(Table::Heartbeats, &frame) else { continue };
            let ours = small.to_batch(Table::Heartbeats);
            if let Ok(arrows) = ipc::decode(Table::Heartbeats, &frame) {
                let mut expected = Vec::from_iter(HeartbeatRow::read(&arrows).unwrap());
                expected.sort_by_key(|row| row.time_ns);
                prop_assert_eq!(Vec::from_iter(HeartbeatRow::read(&ours).unwrap()), expected);
            }
        }
    }

    #[test]
    fn a_stream_may_be_cut_into_two_frames_anywhere(names in vec("[aé]{0,3}", 1..9), cut in any::<prop::sample::Index>()) {
        let sent = Vec::from_iter(names.iter().map(|name| RangeRow { name, ..RangeRow::default() }));
        let mut rows = Rows::default();
        sent.iter().for_each(|row| rows.push(row));
        let stream = zstd::decode_all(&*ipc::encode(&rows.finish().next().unwrap().1).unwrap()).unwrap();
        let (first, second) = stream.split_at(cut.index(stream.len()));
        let frames = [first, second].map(|piece| zstd::bulk::compress(piece, 1).unwrap()).concat();
        prop_assert_eq!(ipc::Frames::of(&frames).unwrap().decoded_bytes(), stream.len());
        let whole = receive(Table::Ranges, &zstd::bulk::compress(&stream, 1).unwrap()).unwrap();
        prop_assert!(matches!(whole, Received::Small(_)));
        let whole = whole.to_batch(Table::Ranges);
        prop_assert_eq!(&Vec::from_iter(RangeRow::read(&whole).unwrap()), &sent);
        // The second time, the first frame is known.
        for _ in 0..2 {
            let batch = receive(Table::Ranges, &frames).unwrap().to_batch(Table::Ranges);
            prop_assert_eq!(&Vec::from_iter(RangeRow::read(&batch).unwrap()), &sent);
            prop_assert!(receive(Table::Steps, &frames).is_err());
        }
    }

    #[test]
    fn windows_with_the_same_names_begin_with_the_same_frame(
        (names, shuffled) in vec("[a-d]{1,3}", 1..20).prop_flat_map(|names| (Just(names.clone()), Just(names).prop_shuffle())),
    ) {
        let [one, other] = [(names, 1), (shuffled, 2)].map(|(names, duration_ns)| {
            let mut window = Window::default();
            names.iter().for_each(|name| window.add(range_sample(name, duration_ns)));
            let comm = format!("group {duration_ns}");
            window.add(Sample { comm: Some(&comm), ..Sample::of(SummaryKind::Collective, "all_reduce", None) });
            let sent = closed(window);
            let mut frames = ipc::encode(&sent).unwrap();
            let Ok(small @ Received::Small(_)) = receive(Table::Summaries, &frames) else { panic!("it is small") };
            assert!(SummaryRow::read(&small.to_batch(Table::Summaries)).unwrap().eq(SummaryRow::read(&sent).unwrap()));
            let rows = frames.split_off(zstd::zstd_safe::find_frame_compressed_size(&frames).unwrap());
            (frames, rows)
        });
        prop_assert!(one.0 == other.0 && one.1 != other.1);
    }

    #[test]
    fn merged_small_tables_keep_each_row_with_its_owner(
        processes in vec(vec(vec((0..9i64, any::<Option<bool>>(), any::<Option<i64>>(), prop::option::of("[aé]{0,2}")), 1..12), 1..4), 1..4),
    ) {
        let (mut expected, mut received) = (Vec::new(), Vec::new());
        for (rank, parts) in (0..).zip(&processes) {
            let (rank, mut own, mut small) = ((rank != 1).then_some(rank), Vec::new(), Vec::new());
            for beats in parts {
                let mut rows = Rows::default();
                for (time_ns, stalled, step, attrs) in beats {
                    own.push(HeartbeatRow { time_ns: *time_ns, stalled: *stalled, step: *step, attrs: attrs.as_deref(), ..HeartbeatRow::default() });
                    rows.push(&own[own.len() - 1]);
                }
                let frame = ipc::encode(&rows.finish().next().unwrap().1).unwrap();
                let Ok(Received::Small(rows)) = receive(Table::Heartbeats, &frame) else { panic!("it is small") };
                small.push(rows);
            }
            own.sort_by_key(|row| row.time_ns);
            expected.extend(own.into_iter().map(|row| (format!("{rank:?}"), rank, 7, row)));
            received.push((rank, small));
        }
        let each = received.iter().map(|(rank, small)| (format!("{rank:?}"), *rank, 7, small.iter().map(AsRef::as_ref).collect()));
        let batch = gputrace_schema::SmallRows::merged(Table::Heartbeats, each);
        let found = gputrace_schema::owners(&batch).unwrap().zip(HeartbeatRow::read(&batch).unwrap());
        prop_assert_eq!(Vec::from_iter(found.map(|(owner, row)| (owner.process.to_string(), owner.rank, owner.attempt, row))), expected);
    }

    #[test]
    fn rows_cross_the_wire_whole_and_damage_never_panics(
        ranges in vec((any::<Option<i64>>(), ".{0,8}"), 1..20),
        damage in vec((any::<prop::sample::Index>(), any::<u8>()), 1..4),
    ) {
        let sent: Vec<_> = ranges.iter().map(|(start_ns, name)| RangeRow { start_ns: *start_ns, name, ..RangeRow::default() }).collect();
        let mut rows = Rows::default();
        sent.iter().for_each(|row| rows.push(row));
        let frame = ipc::encode(&rows.finish().next().unwrap().1).unwrap();
        let batch = ipc::decode(Table::Ranges, &frame).unwrap();
        prop_assert_eq!(RangeRow::read(&batch).unwrap().collect::<Vec<_>>(), sent);
        prop_assert!(ipc::decode(Table::Steps, &frame).is_err());

        let mut stream = zstd::bulk::decompress(&frame, 1 << 20).unwrap();
        for (place, byte) in damage {
            *place.get_mut(&mut stream) = byte;
        }
        if let Ok(batch) = ipc::decode(Table::Ranges, &zstd::bulk::compress(&stream, 1).unwrap()) {
            prop_assert_eq!(RangeRow::read(&batch).unwrap().count(), batch.num_rows());
        }
    }
}

#[test]
fn names_past_the_cap_are_folded_and_still_counted() {
    let mut window = Window::default();
    (0..2000).for_each(|number| window.add(range_sample(&format!("request {number}x"), 3)));
    let batch = closed(window);
    let rows: Vec<_> = SummaryRow::read(&batch).unwrap().collect();
    let folded = rows.iter().find(|row| row.name == "(other)").unwrap();
    assert_eq!((rows.len(), folded.count), (513, Some(2000 - 512)));
    assert_eq!(rows.iter().map(|row| row.total_ns.unwrap()).sum::<i64>(), 6000);
}
