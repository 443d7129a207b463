//! Decimals to integers, with no floating point between: a double cannot hold today's time in nanoseconds.

/// The number times ten to `places`, rounded. `None` if it is no number or does not fit.
pub fn scaled(text: &[u8], places: i32) -> Option<i64> {
    let (is_negative, text) = text.strip_prefix(b"-").map_or((false, text), |rest| (true, rest));
    let (mut digits, mut exponent, mut has_digit, mut has_point) = (0u128, places, false, false);
    for (at, &byte) in text.iter().enumerate() {
        match byte {
            b'0'..=b'9' if digits < 10u128.pow(30) => {
                (digits, has_digit) = (digits * 10 + u128::from(byte - b'0'), true);
                exponent -= i32::from(has_point);
            }
            b'0'..=b'9' => exponent += i32::from(!has_point),
            b'.' if !has_point => has_point = true,
            b'e' | b'E' => {
                exponent = exponent.checked_add(str::from_utf8(&text[at + 1..]).ok()?.parse().ok()?)?;
                break;
            }
            _ => return None,
        }
    }
    let magnitude = match 10u128.checked_pow(exponent.unsigned_abs()) {
        Some(power) if exponent >= 0 => digits.checked_mul(power)?,
        Some(power) => (digits + power / 2) / power,
        None if exponent < 0 || digits == 0 => 0,
        None => return None,
    };
    let magnitude = i64::try_from(magnitude).ok().filter(|_| has_digit)?;
    Some(if is_negative { -magnitude } else { magnitude })
}

#[test]
fn decimals_are_exact() {
    for (text, nanoseconds) in [
        ("1778600000000000.010", Some(1_778_600_000_000_000_010)),
        ("0.05", Some(50)),
        ("2.9999999999999999999999999999999999999999999", Some(3000)),
        ("1.75e15", Some(1_750_000_000_000_000_000)),
        ("-5E-3", Some(-5)),
        ("1e-400", Some(0)),
        ("1e400", None),
        ("9300000000000000", None),
        ("NaN", None),
        ("1.2.3", None),
        (".", None),
        ("", None),
    ] {
        assert_eq!(scaled(text.as_bytes(), 3), nanoseconds, "{text}");
    }
}
