//! Tool names and call ids that one API refuses, encoded so that the other gets its own back.

use std::collections::HashMap;
use std::hash::Hasher;

use siphasher::sip::SipHasher13;

use super::quirks::Ids;

const ENCODED: &str = "belay_";

/// It ends up in conversations that clients keep, so it is the same in every release.
pub(crate) fn digest(text: &str) -> u64 {
    let mut hasher = SipHasher13::new();
    hasher.write(text.as_bytes());
    hasher.write(&[0xff]);
    hasher.finish()
}

fn is_plain(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'-'
}

/// The ids of a conversation's calls. The messages API wants each to be plain, and unique.
#[derive(Default)]
pub(crate) struct CallIds {
    /// By digest, so that a long stream keeps little: the highest number that each has been given.
    uses: HashMap<u64, u64>,
}

impl CallIds {
    /// Notes an id that the messages API has seen.
    pub(super) fn note(&mut self, id: &str) {
        let (number, original) = decode(id).unwrap_or((0, id.into()));
        let uses = self.uses.entry(digest(&original)).or_default();
        *uses = number.max(*uses);
    }

    /// The id for a new call.
    pub(super) fn next(&mut self, id: &str) -> String {
        self.uses.entry(digest(id)).and_modify(|uses| *uses = uses.saturating_add(1)).or_default();
        let number = self.uses[&digest(id)];
        if number == 0 && !id.is_empty() && id.bytes().all(is_plain) && !id.starts_with(ENCODED) {
            return id.into();
        }
        let escape = |byte| match is_plain(byte) && byte != b'-' {
            true => char::from(byte).to_string(),
            false => format!("-{byte:02x}"),
        };
        format!("{ENCODED}{number}_{}", id.bytes().map(escape).collect::<String>())
    }
}

fn decode(id: &str) -> Option<(u64, String)> {
    let (number, escaped) = id.strip_prefix(ENCODED)?.split_once('_')?;
    let mut pieces = escaped.split('-');
    let mut bytes = Vec::from(pieces.next()?);
    for piece in pieces {
        let (hex, rest) = piece.split_at_checked(2)?;
        bytes.push(u8::from_str_radix(hex, 16).ok()?);
        bytes.extend_from_slice(rest.as_bytes());
    }
    Some((number.parse().ok()?, String::from_utf8(bytes).ok()?))
}

/// An id as one of OpenAI's APIs takes it. Answers never repeat one, so a digest can stand in.
pub(crate) fn fitted(id: &str, form: Ids) -> String {
    let original = decode(id).map(|(_, original)| original).filter(|it| !it.is_empty());
    let may_be_long = original.is_some() && form == Ids::Any;
    let id = original.unwrap_or_else(|| id.into());
    match form {
        Ids::NineAlphanumerics
            if id.len() != 9 || !id.bytes().all(|it| it.is_ascii_alphanumeric()) =>
        {
            format!("{:09x}", digest(&id) >> 28)
        }
        _ if id.len() > 40 && !may_be_long => short(&id),
        _ => id,
    }
}

pub(super) fn short(id: &str) -> String {
    format!("call_{:016x}", digest(id))
}

/// The tools whose names had to change.
#[derive(Default)]
pub(crate) struct ToolNames(HashMap<String, String>);

impl ToolNames {
    const LONGEST: usize = 64;

    pub(super) fn encode(&mut self, name: &str) -> String {
        if name.len() <= Self::LONGEST && name.bytes().all(is_plain) {
            return name.into();
        }
        // The end is kept, as MCP tools' names begin with their server's.
        let plain = name.bytes().map(|it| if is_plain(it) { char::from(it) } else { '_' });
        let end: String = plain.skip(name.len().saturating_sub(Self::LONGEST - 10)).collect();
        let encoded = format!("t{:08x}_{end}", digest(name) >> 32);
        self.0.insert(encoded.clone(), name.into());
        encoded
    }

    pub(crate) fn decode<'a>(&'a self, name: &'a str) -> &'a str {
        self.0.get(name).map_or(name, |original| original)
    }
}

#[test]
fn a_digest_is_what_it_was_in_every_release() {
    assert_eq!(digest("order 17"), 0xc6f9dfe1912b6de3);
}
