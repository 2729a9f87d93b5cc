//! How many tokens a text takes, by the rules that tokenizers have in common.
//!
//! A word is about one token. Digits, punctuation and changes of case each start another, which is
//! why numbers, hex and base64 take four times as many for their length as English does.

use std::ops::Range;

/// Costs are in sixteenths of a token.
const TOKEN: u64 = 16;
/// A long text is read in so many windows of so many bytes, each after a few that set the state.
const WINDOWS: usize = 32;
const WINDOW: usize = 128;
const RUN_UP: usize = 24;
const LONGEST_UNSAMPLED: usize = WINDOWS * (WINDOW + RUN_UP);

/// The tokens of JSON `text`, outside the `skipped` ranges, which are in order.
pub(super) fn in_prompt(text: &[u8], skipped: &[Range<usize>]) -> u64 {
    let starts = std::iter::once(0).chain(skipped.iter().map(|it| it.end));
    let ends = skipped.iter().map(|it| it.start).chain([text.len()]);
    let parts = starts.zip(ends).filter_map(|(start, end)| text.get(start..end));
    let length: usize = parts.clone().map(<[u8]>::len).sum();
    let cost = match length <= LONGEST_UNSAMPLED {
        true => parts.map(|part| cost(part, 0)).sum(),
        false => sampled(parts, length),
    };
    // Claude's tokenizer takes more than the open ones that these rules were checked against.
    (cost + cost / 10).div_ceil(TOKEN)
}

/// The tokens of one piece of an answer. A server that streams sends at least one in each.
pub(crate) fn in_answer(text: &[u8]) -> u64 {
    let cost = match text.len() <= LONGEST_UNSAMPLED {
        true => cost(text, 0),
        false => sampled([text].into_iter(), text.len()),
    };
    ((cost + TOKEN / 2) / TOKEN).max((!text.is_empty()).into())
}

fn sampled<'a>(parts: impl Iterator<Item = &'a [u8]>, length: usize) -> u64 {
    // Uneven gaps keep the windows from all falling on one column of a table.
    let gap = length / WINDOWS;
    let mut windows = (0..WINDOWS).map(|at| at * gap + at * at * 37 % (gap - WINDOW)).peekable();
    let (mut offset, mut read, mut total) = (0, 0, 0);
    for part in parts {
        while let Some(start) =
            windows.next_if(|it| *it < offset + part.len()).map(|it| it - offset)
        {
            let (from, to) = (start.saturating_sub(RUN_UP), part.len().min(start + WINDOW));
            (read, total) = (read + to - start, total + cost(&part[from..to], start - from));
        }
        offset += part.len();
    }
    total.saturating_mul(length as u64) / read.max(1) as u64
}

/// The cost of `text` after its first `uncounted` bytes.
fn cost(text: &[u8], uncounted: usize) -> u64 {
    let (mut at, mut previous, mut letters, mut total) = (0, b' ', 0, 0);
    while let Some(&byte) = text.get(at) {
        let (byte, length) = match (byte, text.get(at + 1..).unwrap_or_default()) {
            (b'\\', [b'u', b'0', b'0'..=b'7', ..]) => (0xC0, 6),
            (b'\\', [b'u', ..]) => (0xE0, 6),
            (b'\\', [b'n' | b'r' | b't', ..]) => (b'\n', 2),
            (b'\\', [escaped, ..]) => (*escaped, 2),
            _ => (byte, 1),
        };
        let cost = match byte {
            0xF0.. => 40,
            0xE0.. => 22,
            0xC0.. => 8,
            0x80.. => 0,
            b'a'..=b'z' | b'A'..=b'Z' => letter(byte, previous, letters),
            b'0'..=b'9' if previous == b' ' => 2 * TOKEN,
            b'0'..=b'9' => TOKEN,
            b' ' => u64::from(previous == b' '),
            _ if byte == previous => 3,
            _ if previous.is_ascii_punctuation() => 8,
            _ => TOKEN,
        };
        total += if at >= uncounted { cost } else { 0 };
        letters = if byte.is_ascii_alphabetic() { letters + 1 } else { 0 };
        (at, previous) = (at + length, byte);
    }
    total
}

/// `letters` of the same word came before it.
fn letter(byte: u8, previous: u8, letters: usize) -> u64 {
    match (byte.is_ascii_uppercase(), previous.is_ascii_uppercase(), letters) {
        (_, _, 0) | (true, false, _) | (false, true, 2..) => TOKEN,
        (true, true, _) | (_, _, 20..) => 9,
        (_, _, 6..) => 1,
        _ => 0,
    }
}
