//! The ways in which a server may write a secret that it echoes.

use percent_encoding::percent_decode_str;

/// PHP, .NET and Gson escape some of base64's characters in JSON. A tool's result that is JSON text has
/// them escaped twice, and a page has entities.
const ESCAPES: &[&[(char, &str)]] = &[
    &[('/', r"\/")],
    &[('/', r"\\/")],
    &[('/', r"\\\/")],
    &[('+', r"\u002B")],
    &[('+', r"\\u002B")],
    &[('=', r"\u003d")],
    &[('=', r"\\u003d")],
    &[('/', "&#x2F;"), ('=', "&#x3D;")],
    &[('/', "&#x2F;")],
    &[('+', "&#43;")],
];

/// Each further kind of character would double the number of spellings.
const MOST_CHOICES: usize = 4;

pub(super) fn spellings(secret: &str) -> Vec<String> {
    let mut all = vec![secret.to_owned()];
    if !secret.bytes().any(is_reserved) {
        return all;
    }
    let escaped = ESCAPES.iter().map(|changes| {
        changes.iter().fold(secret.to_owned(), |text, (from, to)| text.replace(*from, to))
    });
    let decoded = percent_decode_str(secret).decode_utf8_lossy();
    for spelling in escaped.chain(in_urls(secret)).chain(in_urls(&decoded)) {
        if !all.contains(&spelling) {
            all.push(spelling);
        }
    }
    all
}

/// Encoders differ in which characters they leave alone, and in the case of their digits.
fn in_urls(secret: &str) -> impl Iterator<Item = String> {
    let kinds = Vec::from_iter(
        (0..=u8::MAX).filter(|it| is_reserved(*it)).filter(|it| secret.as_bytes().contains(it)),
    );
    let choices = 0..1_u32 << kinds.len().min(MOST_CHOICES);
    choices.flat_map(|it| [(it, false), (it, true)]).map(move |(choice, is_lowercase)| {
        let write = |letter: char| {
            let kind = kinds.iter().position(|it| char::from(*it) == letter);
            match kind.filter(|at| choice >> at.min(&(MOST_CHOICES - 1)) & 1 == 1) {
                Some(at) if is_lowercase => format!("%{:02x}", kinds[at]),
                Some(at) => format!("%{:02X}", kinds[at]),
                None => letter.into(),
            }
        };
        secret.chars().map(write).collect()
    })
}

fn is_reserved(byte: u8) -> bool {
    byte.is_ascii_punctuation() && !b"-._".contains(&byte)
}

#[test]
fn a_secret_is_known_in_the_spellings_of_urls_pages_and_other_json_writers() {
    for (secret, echoes) in [
        ("a/b+c", r"a/b+c a\/b+c a/b\u002Bc a\\/b+c a\\\/b+c a/b\\u002Bc a&#x2F;b+c a/b&#43;c"),
        ("a/b+c==", "a%2Fb%2Bc%3D%3D a/b%2Bc%3D%3D a%2Fb+c== a%2fb%2bc%3d%3d a%2Fb%2Bc=="),
        ("a/b=", r"a/b\u003d a/b\\u003d"),
        ("/bot1:a", "%2Fbot1%3Aa /bot1%3Aa %2Fbot1:a"),
        ("a%2Fb%3D", "a/b= a/b%3D a%2fb%3d a%252Fb%253D"),
        ("a!$&@~", "a%21%24%26%40%7E"),
    ] {
        let known = spellings(secret);
        echoes.split(' ').for_each(|it| assert!(known.contains(&it.into()), "{it}"));
    }
    assert_eq!(spellings("sk-a_1.b"), ["sk-a_1.b"]);
}
