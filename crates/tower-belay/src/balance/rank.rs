//! The hashes that place a request in a pool. Every process and every release must agree on them, or
//! a keyed request would be sent again to a member that does not know its key.

use std::hash::Hasher;

use siphasher::sip::SipHasher13;

const END_OF_TEXT: u8 = 0xff;

pub(super) fn of_key(key: &str) -> u64 {
    finish(SipHasher13::new(), key)
}

/// A request has a `key`, or else takes its `turn`.
pub(super) fn of_member(name: &str, key: Option<u64>, turn: Option<usize>) -> u64 {
    let mut hasher = SipHasher13::new();
    for number in [key, turn.map(|it| it as u64)] {
        hasher.write(&u64::from(number.is_some()).to_le_bytes());
        number.inspect(|it| hasher.write(&it.to_le_bytes()));
    }
    finish(hasher, name)
}

fn finish(mut hasher: SipHasher13, text: &str) -> u64 {
    hasher.write(text.as_bytes());
    hasher.write(&[END_OF_TEXT]);
    hasher.finish()
}

#[test]
fn a_key_has_the_rank_that_it_had_in_every_release() {
    assert_eq!(of_member("east", Some(of_key("order 17")), None), 0xd1e74666b21d3db1);
}
