//! Values that check themselves as they are read, so that a mistake is reported with its line.

use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::str::FromStr;
use std::time::Duration;

use serde::de::value::SeqAccessDeserializer;
use serde::de::{Error, IntoDeserializer, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use tower_belay::Hedge;
use tower_belay_http::{Dialect, Endpoint, ModelApi};

/// A duration longer than zero, written with its unit.
#[derive(Clone, Copy)]
pub(crate) struct Span(pub(crate) Duration);

impl FromStr for Span {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let sane = Duration::from_millis(1)..=Duration::from_hours(366 * 24);
        let duration = humantime::parse_duration(text).ok().filter(|it| sane.contains(it));
        duration.map(Self).ok_or("give a duration from 1 ms to a year, with its unit, such as 60s")
    }
}

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Text;

        impl Visitor<'_> for Text {
            type Value = Span;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(r#"a duration from 1 ms to a year, in quotes and with its unit, such as "60s" or "500ms""#)
            }

            fn visit_str<E: Error>(self, text: &str) -> Result<Span, E> {
                text.parse().map_err(|_| E::invalid_value(serde::de::Unexpected::Str(text), &self))
            }
        }
        deserializer.deserialize_str(Text)
    }
}

/// The content of the environment variable that the file names.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Secret {
    pub(crate) value: String,
}

impl TryFrom<String> for Secret {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let value = std::env::var(&name).ok().map(|value| value.trim().to_owned());
        value.filter(|value| !value.is_empty()).map(|value| Self { value }).ok_or_else(|| {
            // What is not a variable's name may be the secret itself, so it is not repeated.
            match name.chars().all(|it| it.is_ascii_uppercase() || it.is_ascii_digit() || it == '_') {
                true => format!("the environment variable {name} is not set; export it, or remove this setting"),
                false => "no environment variable of that name is set; give the variable's name, not the secret".into(),
            }
        })
    }
}

/// A client's token, which is known by the name of its variable.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Token {
    pub(crate) variable: String,
    pub(crate) value: String,
}

impl TryFrom<String> for Token {
    type Error = String;

    fn try_from(variable: String) -> Result<Self, String> {
        Secret::try_from(variable.clone()).map(|Secret { value }| Self { variable, value })
    }
}

/// An amount in your currency, kept in millionths.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "f64")]
pub(crate) struct Money(pub(crate) u64);

impl Money {
    pub(crate) const UNIT: u64 = 1_000_000;
}

impl TryFrom<f64> for Money {
    type Error = &'static str;

    fn try_from(amount: f64) -> Result<Self, Self::Error> {
        let valid = amount == 0.0 || (1e-6..=1e9).contains(&amount);
        valid
            .then(|| Self((amount * 1e6).round() as u64))
            .ok_or("must be 0, or from 0.000001 to 1000000000")
    }
}

/// What a price is multiplied by, kept as a percentage.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "f64")]
pub(crate) struct Factor(pub(crate) u16);

impl TryFrom<f64> for Factor {
    type Error = &'static str;

    fn try_from(factor: f64) -> Result<Self, Self::Error> {
        let is_valid = (0.01..=100.0).contains(&factor);
        is_valid.then(|| Self((factor * 100.0).round() as u16)).ok_or("must be from 0.01 to 100")
    }
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Url {
    pub(crate) endpoint: Endpoint,
    /// Without the query or any password, so that it can be shown.
    pub(crate) origin: String,
    pub(crate) whole: http::Uri,
}

impl TryFrom<String> for Url {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let endpoint = Endpoint::new(&text).map_err(|error| error.to_string())?;
        let uri: http::Uri = text.trim().parse().map_err(|_| "is not a URL")?;
        match uri.authority().map(|authority| authority.as_str()).filter(|it| !it.contains('@')) {
            Some(host) => Ok(Self {
                endpoint,
                origin: format!("{}://{host}", uri.scheme_str().unwrap_or_default()),
                whole: uri,
            }),
            None => Err("must not hold a user or password; use api_key_env".into()),
        }
    }
}

pub(super) fn dialect<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Dialect>, D::Error> {
    let name = String::deserialize(deserializer)?;
    let dialect = Dialect::named(&name.trim().to_lowercase());
    dialect.map(Some).ok_or_else(|| D::Error::unknown_variant(&name, Dialect::NAMES))
}

pub(super) fn apis<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<ModelApi>, D::Error> {
    let api = |name: String| match &*name {
        "chat" => Some(ModelApi::Chat),
        "messages" => Some(ModelApi::Messages),
        "responses" => Some(ModelApi::Responses),
        "gemini" => Some(ModelApi::Gemini),
        _ => None,
    };
    let apis = Vec::deserialize(deserializer)
        .unwrap_or_default()
        .into_iter()
        .map(api)
        .collect::<Option<Vec<_>>>();
    apis.filter(|it| !it.is_empty()).ok_or_else(|| {
        D::Error::custom(
            r#"must be a list of "chat", "messages", "responses" or "gemini", such as ["chat"]"#,
        )
    })
}

pub(super) fn address<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<SocketAddr>, D::Error> {
    let text = String::deserialize(deserializer).unwrap_or_default();
    let address = text.trim().to_socket_addrs().ok().and_then(Iterator::min);
    address.map(Some).ok_or_else(|| {
        D::Error::custom(r#"must be an address and a port, such as "127.0.0.1:8080""#)
    })
}

pub(super) fn hedge<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Hedge>, D::Error> {
    let text = String::deserialize(deserializer).unwrap_or_default();
    if text.trim().eq_ignore_ascii_case("auto") {
        return Ok(Some(Hedge::Auto));
    }
    let delay: Result<_, D::Error> = Span::deserialize(text.into_deserializer());
    delay.map(|it| Some(Hedge::After(it.0))).map_err(|_| {
        D::Error::custom(
            r#"must be "auto", or a duration in quotes and with its unit, such as "2s""#,
        )
    })
}

pub(super) fn one_or_more<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<Secret>, D::Error> {
    struct Names;

    impl<'de> Visitor<'de> for Names {
        type Value = Vec<Secret>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("the name of an environment variable, or a list of them")
        }

        fn visit_str<E: Error>(self, name: &str) -> Result<Vec<Secret>, E> {
            Secret::try_from(name.to_owned()).map(|it| vec![it]).map_err(E::custom)
        }

        fn visit_seq<A: SeqAccess<'de>>(self, names: A) -> Result<Vec<Secret>, A::Error> {
            let keys = Vec::deserialize(SeqAccessDeserializer::new(names))?;
            if keys.is_empty() { Err(A::Error::invalid_length(0, &self)) } else { Ok(keys) }
        }
    }
    deserializer.deserialize_any(Names)
}
