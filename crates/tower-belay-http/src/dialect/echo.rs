//! Takes a prompt out of the error that quotes it, because errors reach logs and alerts.

use std::fmt::Write;
use std::ops::Range;

use memchr::memmem;

const REMOVED: &str = "[…]";
/// This many words in a row that are also in the request are a quotation, not chance.
const WORDS: usize = 4;
/// A long word is looked for by its start, as the error may have cut it short.
const WORD_START: usize = 12;

/// `message` without whatever it repeats from the strings in `request`. The names of fields and
/// of the model are kept, because they are what explains an error.
pub(super) fn remove(message: &str, request: &[u8]) -> String {
    let is_quoted = |text: &str| appears_in(text, request) && !is_a_name(text, request);
    let words: Vec<_> = message
        .split(|it: char| it.is_whitespace() || "\"'`\\".contains(it))
        .map(|word| word.trim_matches(|it: char| it.is_ascii_punctuation()))
        .filter(|word| !word.is_empty())
        .map(|word| range_of(word, message))
        .collect();

    let phrases = words.windows(WORDS).map(|words| words[0].start..words[WORDS - 1].end);
    let mut echoes: Vec<_> = phrases.filter(|it| is_quoted(&message[it.clone()])).collect();
    echoes.extend(
        words
            .iter()
            .filter(|word| {
                let word = &message[word.start..word.end];
                let is_unusual =
                    word.len() >= 8 && !word.bytes().skip(1).all(|it| it.is_ascii_lowercase());
                is_unusual
                    && appears_in(&word[..word.floor_char_boundary(WORD_START)], request)
                    && !is_a_name(word, request)
            })
            .cloned(),
    );
    for quote in ['"', '\'', '`'] {
        let between = message.split(quote).skip(1).map(|it| it.trim_end_matches(['.', '…', '\\']));
        echoes.extend(
            between.filter(|it| it.len() >= 4 && is_quoted(it)).map(|it| range_of(it, message)),
        );
    }

    echoes.sort_by_key(|echo| echo.start);
    let (mut kept, mut copied) = (String::new(), 0);
    for echo in echoes {
        let gap = message.get(copied..echo.start).unwrap_or_default();
        // A quotation's odd short word or line break is part of it.
        if copied == 0 || gap.split_whitespace().count() >= WORDS {
            kept = kept + gap + REMOVED;
        }
        copied = copied.max(echo.end);
    }
    kept + &message[copied..]
}

fn range_of(part: &str, whole: &str) -> Range<usize> {
    let start = part.as_ptr().addr() - whole.as_ptr().addr();
    start..start + part.len()
}

fn appears_in(text: &str, request: &[u8]) -> bool {
    let json = serde_json::to_string(text).unwrap_or_default();
    let json = &json[1..json.len() - 1];
    // Python writes JSON in ASCII.
    let in_ascii = || {
        json.encode_utf16().fold(String::new(), |mut text, unit| {
            _ = match u8::try_from(unit).ok().filter(u8::is_ascii) {
                Some(byte) => text.write_char(byte.into()),
                None => write!(text, "\\u{unit:04x}"),
            };
            text
        })
    };
    has(request, json) || (!json.is_ascii() && has(request, &in_ascii()))
}

fn is_a_name(text: &str, request: &[u8]) -> bool {
    let forms =
        [format!("\"{text}\":"), format!("\"model\":\"{text}\""), format!("\"model\": \"{text}\"")];
    forms.iter().any(|form| has(request, form))
}

fn has(request: &[u8], text: &str) -> bool {
    memmem::find(request, text.as_bytes()).is_some()
}
