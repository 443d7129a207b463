//! The time that some spans cover, with overlaps counted once.

#[derive(Clone, Debug, Default)]
pub struct Cover(Vec<(i64, i64)>);

impl FromIterator<(i64, i64)> for Cover {
    fn from_iter<I: IntoIterator<Item = (i64, i64)>>(spans: I) -> Self {
        let mut cover = Self::default();
        spans.into_iter().for_each(|span| cover.add(span));
        cover.settle();
        cover
    }
}

impl Cover {
    /// Spans that come out of order need `settle` afterwards.
    pub fn add(&mut self, (start, end): (i64, i64)) {
        match self.0.last_mut() {
            Some(last) if (last.0..=last.1).contains(&start) => last.1 = last.1.max(end),
            _ => self.0.extend((start < end).then_some((start, end))),
        }
    }

    pub fn settle(&mut self) {
        if !self.0.is_sorted_by(|one, next| one.1 < next.0) {
            self.0.sort_unstable();
            std::mem::take(&mut self.0).into_iter().for_each(|span| self.add(span));
        }
    }

    pub fn spans(&self) -> impl Iterator<Item = (i64, i64)> {
        self.0.iter().copied()
    }

    pub fn total(&self) -> i64 {
        self.spans().map(|(start, end)| end - start).sum()
    }

    pub fn minus(&self, other: &Self) -> Self {
        let (mut rest, mut others) = (Self::default(), &other.0[..]);
        for (mut start, end) in self.spans() {
            while let Some(&(other_start, other_end)) = others.first().filter(|other| other.0 < end) {
                rest.add((start, other_start));
                start = start.max(other_end);
                if other_end > end {
                    break;
                }
                others = &others[1..];
            }
            rest.add((start, end));
        }
        rest
    }

    pub fn between(&self, from: i64, to: i64) -> i64 {
        let overlapping =
            self.0[self.0.partition_point(|span| span.1 <= from)..].iter().take_while(|span| span.0 < to);
        overlapping.map(|span| span.1.min(to) - span.0.max(from)).sum::<i64>().max(0)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn spans() -> impl Strategy<Value = Vec<(i64, i64)>> {
        prop::collection::vec((0..60i64, 0..12i64).prop_map(|(start, length)| (start, start + length)), 0..10)
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn it_agrees_with_counting_each_moment(one in spans(), other in spans(), from in 0..70i64, to in 0..70i64) {
            let covers = |spans: &[(i64, i64)], time| spans.iter().any(|&(start, end)| (start..end).contains(&time));
            let count = |from, to| (from..to).filter(|&time| covers(&one, time) && !covers(&other, time)).count() as i64;
            let rest = Cover::from_iter(one.clone()).minus(&Cover::from_iter(other.clone()));
            prop_assert_eq!((rest.total(), rest.between(from, to)), (count(0, 80), count(from, to)));
        }
    }
}
