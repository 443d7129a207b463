//! Text from jobs and files, made safe for a terminal or a log.

/// Without control characters, or those that turn the direction of the text around them.
pub fn printable(text: &str) -> String {
    let is_unsafe =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if is_unsafe(c) { '?' } else { c }).collect()
}
