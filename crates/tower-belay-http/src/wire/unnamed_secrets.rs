//! The secrets in a backend's own URL and headers that have no name to know them by.

use http::Uri;

/// Few words are this long and also have a digit or several capitals.
const SHORTEST_RANDOM: usize = 12;
/// In base64 for URLs, dashes and underscores can break a token into runs shorter than that.
const SHORTEST_BASE64: usize = 16;

/// A token in a URL may as well be an account's id, which good answers are full of. So an answer
/// loses only an echo of the URL, and an error loses the token wherever it stands.
#[derive(Clone)]
pub(crate) struct UnnamedSecrets {
    /// The path as far as its last segment with a token, and each parameter that holds one.
    pub(super) echoes: Vec<String>,
    /// Also each token, and a path with a code that is too short to be sure of.
    pub(crate) in_errors: Vec<String>,
}

impl UnnamedSecrets {
    pub(crate) fn of(url: &Uri) -> Self {
        let (path, query) = (url.path(), url.query().unwrap_or_default());
        let last = path.rsplit('/').find(|it| tokens(it).next().is_some());
        let end = last.and_then(|it| Some(path.rfind(it)? + it.len()));
        let parameters = query.split('&').filter(|it| tokens(it).next().is_some());
        let echoes = end.map(|end| &path[..end]).into_iter().chain(parameters);
        let coded = path.split('/').any(is_code).then(|| path.trim_end_matches('/'));
        let in_errors =
            coded.into_iter().chain(echoes.clone()).chain(tokens(path)).chain(tokens(query));
        Self {
            echoes: echoes.map(Into::into).collect(),
            in_errors: in_errors.map(Into::into).collect(),
        }
    }

    /// For the value of a header that goes to this backend with every request.
    pub(crate) fn add_to_errors(&mut self, value: &str) {
        self.in_errors.extend(tokens(value).map(Into::into));
    }
}

/// The parts of `text` that look drawn at random.
pub(super) fn tokens(text: &str) -> impl Iterator<Item = &str> {
    let count = |text: &str, is: fn(&u8) -> bool| text.bytes().filter(is).count();
    let is_random = move |run: &str| {
        run.len() >= SHORTEST_RANDOM
            && (count(run, u8::is_ascii_uppercase) > 4 || count(run, u8::is_ascii_digit) > 0)
    };
    let is_base64 = move |word: &str| {
        let capitals = count(word, u8::is_ascii_uppercase);
        word.len() >= SHORTEST_BASE64
            && capitals > 0
            && capitals + count(word, u8::is_ascii_digit) > 3
    };
    text.split(|it: char| !it.is_ascii_alphanumeric() && !"-_%+".contains(it))
        .filter(move |word| is_base64(word) || word.split(['-', '_']).any(is_random))
}

/// Such as the `bq3x9z` of a webhook, and not a version such as `v1beta`.
fn is_code(segment: &str) -> bool {
    let bytes = segment.as_bytes();
    bytes.len() >= 6
        && bytes.iter().any(u8::is_ascii_digit)
        && bytes.iter().any(u8::is_ascii_alphabetic)
        && !matches!(bytes, [b'v', b'0'..=b'9', ..])
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    proptest! {
        #![proptest_config(seeded(2_000))]

        #[test]
        fn a_random_token_is_known(token in "[A-Za-z0-9_-]{32}|[0-9a-f]{32}|[A-Za-z0-9]{24}") {
            let secrets = UnnamedSecrets::of(&format!("/bot1:{token}/send").parse().unwrap());
            prop_assert_eq!(secrets.echoes, [format!("/bot1:{token}")]);
        }
    }

    #[test]
    fn names_and_versions_are_no_tokens() {
        let url =
            "/v1beta/projects/my-shop-2026-backend/OrderManagement?api-version=2024-10-21-preview";
        assert_eq!(tokens(url).next(), None);
    }
}
