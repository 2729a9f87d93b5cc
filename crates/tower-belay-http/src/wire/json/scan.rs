//! The two loops that large bodies spend their time in. A block is tested with no branch inside it,
//! so that the compiler uses vector instructions.

const BLOCK: usize = 64;

/// Where the string ends whose inside `text` begins with.
pub(super) fn closing_quote(text: &[u8]) -> Option<usize> {
    let mut at = 0;
    loop {
        at += memchr::memchr(b'"', &text[at..])?;
        if text[..at].iter().rev().take_while(|it| **it == b'\\').count() % 2 == 0 {
            return Some(at);
        }
        at += 1;
        // Code is full of escaped quotes, and a search for each would cost more than this.
        while let Some(block) = text[at - 2..].first_chunk::<{ BLOCK + 2 }>() {
            let may_end = |it: usize| {
                (block[it + 2] == b'"') & ((block[it + 1] != b'\\') | (block[it] == b'\\'))
            };
            if (0..BLOCK).fold(false, |any, it| any | may_end(it)) {
                break;
            }
            at += BLOCK;
        }
    }
}

/// How many of the first bytes could be part of numbers, or stand between them.
pub(super) fn plain_numbers(text: &[u8]) -> usize {
    let fits = |it: u8| {
        let is_numeral = (it.wrapping_sub(b'+') <= b'9' - b'+') & (it != b'/');
        is_numeral | (it | 0x20 == b'e') | (it == b' ') | (it == b'\n')
    };
    let all_fit = |block: &&[u8; BLOCK]| block.iter().fold(true, |all, it| all & fits(*it));
    let at = text.as_chunks().0.iter().take_while(all_fit).count() * BLOCK;
    at + text[at..].iter().take_while(|it| fits(**it)).count()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::super::Paths;
    use super::*;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn a_string_ends_where_it_was_written_to(text in "([a\"]{0,90}\\\\{0,3}){0,6}") {
            let written = serde_json::to_string(&text).unwrap();
            let followed = format!("{}{}", &written[1..], r#", "\"next\"""#.repeat(9));
            prop_assert_eq!(closing_quote(followed.as_bytes()), Some(written.len() - 2));
        }
    }

    #[test]
    fn a_long_list_of_numbers_must_be_whole_and_hold_nothing_odd() {
        let numbers = "-0.0123, 4.5e-7,\n".repeat(100);
        for (rest, is_valid) in [("1]", true), ("null]", true), ("1", false), ("<html>]", false)] {
            let text = format!("[{numbers}{rest}");
            let read = Paths::<()>::default().scan(text.as_bytes(), &mut |_, _| {});
            assert_eq!(read.is_ok(), is_valid, "{rest}");
        }
    }
}
