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
            return without_named_secret(word);
        };
        let (scheme, rest) = word.split_at(start);
        // A password may hold a slash, and then what follows the first colon is no port.
        let authority = rest.split('/').next().unwrap_or_default();
        let has_password = !authority.starts_with('[')
            && authority.split_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_err());
        let user = authority.rfind('@').or_else(|| rest.rfind('@').filter(|_| has_password));
        let address = &rest[user.map_or(0, |at| at + 1)..];
        let (host, path) = address
            .split_at(address.find(['/', '\\', '?', '#', '%', ';']).unwrap_or(address.len()));
        let closing = &path[path.trim_end_matches([')', '"', '\'', ',', ':']).len()..];
        let mark = if path.len() > closing.len() + 1 { "/…" } else { "" };
        format!("{scheme}{host}{mark}{closing}")
    };
    without_parsed_urls(text)
        .split_inclusive(char::is_whitespace)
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

/// What is left of a URL after a space, or of one that has no host, still has its parameters.
fn without_named_secret(word: &str) -> String {
    const NAMES: [&str; 6] = ["key=", "token=", "secret=", "password=", "sig=", "signature="];
    let lowercase = word.to_ascii_lowercase();
    let named = NAMES.iter().filter_map(|name| Some(lowercase.find(name)? + name.len()));
    let parameter = word.find('&').and_then(|at| Some(at + word[at..].find('=')? + 1));
    match named.chain(parameter).min() {
        Some(end) if end < word.len() => format!("{}…", &word[..end]),
        _ => word.to_owned(),
    }
}

/// The `url` crate's `Debug` prints each part of a URL as a field.
fn without_parsed_urls(text: &str) -> String {
    let mut pieces = text.split("Url { scheme: ");
    let first = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(first, |text, it| text + "Url { … }" + it.split_once(" }").map_or("", |it| it.1))
}

#[cfg(test)]
mod tests {
    use crate::failure::{Failure, Kind};

    #[test]
    fn a_secret_is_cut_from_a_url_that_is_broken_or_in_pieces() {
        for (text, shown) in [
            ("GET https://h.test/x?q=a b&key=SEKRET failed", "GET https://h.test/… b&key=… failed"),
            ("https://h.test/?q=a b c&k=SEKRET now", "https://h.test/… b c&k=… now"),
            ("postgres://u:SEKRET/x@h.test/db", "postgres://h.test/…"),
            ("http://h.test:80/@me", "http://h.test:80/…"),
            ("jdbc:sqlserver://h.test;password=SEKRET", "jdbc:sqlserver://h.test/…"),
            ("/v1/x?api_key=SEKRET", "/v1/x?api_key=…"),
            (r#"at Url { scheme: "https", path: "/SEKRET", fragment: None }."#, "at Url { … }."),
            ("max_tokens=5 is a/b", "max_tokens=5 is a/b"),
        ] {
            assert_eq!(Failure::new(Kind::Auth).with_message(text).message(), Some(shown));
        }
    }
}
