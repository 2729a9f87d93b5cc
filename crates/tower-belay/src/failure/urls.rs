//! Keeps the keys that URLs hold out of a failure's text.

/// HTTP clients print the URL in their errors, and any part of it but the host can hold a key.
pub(super) fn without_url_secrets(text: &str) -> String {
    let clean = |word: &str| {
        // JSON may escape its slashes, and a URL inside another is percent-encoded.
        let after_scheme = ["://", r":\/\/", "%3A%2F%2F", "%3a%2f%2f"]
            .into_iter()
            .filter_map(|mark| Some(word.find(mark)? + mark.len()))
            .min();
        let Some(start) = after_scheme.or_else(|| starts_with_host(word).then_some(0)) else {
            return word.to_owned();
        };
        let (scheme, rest) = word.split_at(start);
        let user = rest.split('/').next().and_then(|authority| authority.rfind('@'));
        let address = &rest[user.map_or(0, |at| at + 1)..];
        let (host, path) =
            address.split_at(address.find(['/', '\\', '?', '#', '%']).unwrap_or(address.len()));
        let closing = &path[path.trim_end_matches([')', '"', '\'', ',', ':']).len()..];
        let mark = if path.len() > closing.len() + 1 { "/…" } else { "" };
        format!("{scheme}{host}{mark}{closing}")
    };
    text.split_inclusive(char::is_whitespace)
        .map(|it| clean(it.trim_end()) + &it[it.trim_end().len()..])
        .collect()
}

/// As `api.telegram.org/bot…` does.
fn starts_with_host(word: &str) -> bool {
    let host = word.split_once('/').and_then(|(authority, _)| authority.split(':').next());
    host.and_then(|it| it.rsplit_once('.')).is_some_and(|(name, ending)| {
        !name.is_empty() && ending.len() > 1 && ending.bytes().all(|it| it.is_ascii_lowercase())
    })
}
