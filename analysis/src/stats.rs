//! Statistics that a few wild values do not move.

/// Scales a median absolute deviation to a normal distribution's standard deviation.
const MAD_TO_DEVIATION: f64 = 1.4826;

/// The lower of the two where it falls between. NaN stands for a missing value, and is left out.
pub fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> Option<f64> {
    let mut values: Vec<_> = values.into_iter().filter(|value| !value.is_nan()).collect();
    let at = (values.len().checked_sub(1)? as f64 * share) as usize;
    Some(*values.select_nth_unstable_by(at, f64::total_cmp).1)
}

pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    quantile(values, 0.5)
}

pub fn mean(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let known = values.into_iter().filter(|value| !value.is_nan());
    let (sum, count) = known.fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    (count > 0.0).then(|| sum / count)
}

pub fn deviation(values: &[f64]) -> Option<f64> {
    let middle = median(values.iter().copied())?;
    Some(MAD_TO_DEVIATION * median(values.iter().map(|value| (value - middle).abs()))?)
}

/// The deviation from one value to the next, which a lasting change does not inflate.
pub fn jitter<'a>(series: impl IntoIterator<Item = &'a [f64]>) -> Option<f64> {
    let changes =
        series.into_iter().flat_map(|values| values.windows(2)).map(|pair| (pair[1] - pair[0]).abs());
    Some(MAD_TO_DEVIATION * median(changes)? / std::f64::consts::SQRT_2)
}

/// The most common value, and of several such the least.
pub fn mode<T: Ord>(values: impl IntoIterator<Item = T>) -> Option<T> {
    let mut counts = std::collections::BTreeMap::new();
    values.into_iter().for_each(|value| *counts.entry(value).or_insert(0) += 1);
    counts.into_iter().rev().max_by_key(|&(_, count)| count).map(|(value, _)| value)
}

pub fn ratio(part: i64, whole: i64) -> Option<f64> {
    (whole > 0).then(|| part as f64 / whole as f64)
}
