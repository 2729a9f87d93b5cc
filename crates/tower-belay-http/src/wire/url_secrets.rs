//! The secrets in a backend's own URL, which have no name to know them by.

use http::Uri;

/// Few words are this long and also have a digit or several capitals.
const SHORTEST_RANDOM: usize = 12;

/// A token in a URL may as well be an account's id, which good answers are full of. So an answer
/// loses only an echo of the URL, and an error loses the token wherever it stands.
pub(crate) struct UrlSecrets {
    /// The path as far as its last token, and each parameter that holds one.
    pub(super) echoes: Vec<String>,
    /// Each token, and a path with a code that is too short to be sure of.
    pub(super) in_errors: Vec<String>,
}

impl UrlSecrets {
    pub(crate) fn of(url: &Uri) -> Self {
        let (path, query) = (url.path(), url.query().unwrap_or_default());
        let end = tokens(path).last().and_then(|it| Some(path.rfind(it)? + it.len()));
        let parameters = query.split('&').filter(|it| tokens(it).next().is_some());
        let echoes = end.map(|end| &path[..end]).into_iter().chain(parameters);
        let coded = path.split('/').any(is_code).then(|| path.trim_end_matches('/'));
        let in_errors = coded.into_iter().chain(tokens(path)).chain(tokens(query));
        Self {
            echoes: echoes.map(Into::into).collect(),
            in_errors: in_errors.map(Into::into).collect(),
        }
    }
}

/// The parts of `text` that look drawn at random.
pub(super) fn tokens(text: &str) -> impl Iterator<Item = &str> {
    let is_random = |run: &str| {
        let capitals = run.bytes().filter(u8::is_ascii_uppercase).count();
        run.len() >= SHORTEST_RANDOM && (capitals > 4 || run.bytes().any(|it| it.is_ascii_digit()))
    };
    text.split(|it: char| !it.is_ascii_alphanumeric() && !"-_%+".contains(it))
        .filter(move |word| word.split(['-', '_']).any(is_random))
}

/// Such as the `bq3x9z` of a webhook, and not a version such as `v1beta`.
fn is_code(segment: &str) -> bool {
    let bytes = segment.as_bytes();
    bytes.len() >= 6
        && bytes.iter().any(u8::is_ascii_digit)
        && bytes.iter().any(u8::is_ascii_alphabetic)
        && !matches!(bytes, [b'v', b'0'..=b'9', ..])
}
