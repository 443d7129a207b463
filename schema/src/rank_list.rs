//! Lists of ranks as text, as in `0-3,8`. The order is kept.

/// No job is this large, so a longer list is damage.
pub const MAX_RANKS: usize = 1 << 20;

pub fn format(ranks: &[i32]) -> String {
    let run = |run: &[i32]| match run {
        [first, _, .., last] => format!("{first}-{last}"),
        _ => run.iter().map(i32::to_string).collect::<Vec<_>>().join(","),
    };
    ranks.chunk_by(|one, next| one.checked_add(1) == Some(*next)).map(run).collect::<Vec<_>>().join(",")
}

pub fn parse(text: &str) -> Option<Vec<i32>> {
    let mut ranks = Vec::new();
    for run in text.split(',') {
        let (first, last) = run.split_once('-').unwrap_or((run, run));
        let (first, last): (i32, i32) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
        if ranks.len() + usize::try_from(last.checked_sub(first)?).ok()? >= MAX_RANKS {
            return None;
        }
        ranks.extend(first..=last);
    }
    Some(ranks)
}

#[test]
fn lists_keep_their_order_and_bad_ones_are_refused() {
    let ranks = [4, 5, 6, 7, 0, 1, 9];
    assert_eq!(format(&ranks), "4-7,0,1,9");
    assert_eq!(parse(&format(&ranks)).unwrap(), ranks);
    for text in ["", "3-1", "-1", "0, 1, ..., 9", "0-2000000000"] {
        assert_eq!(parse(text), None, "{text}");
    }
}
