//! Provider knowledge as data: a table for each provider, and one interpreter for them all.

mod api;
mod complaint;
mod echo;
pub(crate) mod error;
#[cfg(feature = "tonic")]
pub(crate) mod grpc;
mod hint;
mod limits;
mod providers;
mod reply;
mod rule;
mod scope;
mod sign;

use std::any::Any;
use std::fmt;
use std::panic::RefUnwindSafe;
use std::sync::{Arc, OnceLock};

use http::StatusCode;

pub use self::api::Api;
pub(crate) use self::complaint::{Found, LARGEST_ERROR, Sent, shorten};
pub use self::error::Error;
#[cfg(any(feature = "axum", feature = "tonic"))]
pub(crate) use self::error::SERVER_QUOTES;
pub(crate) use self::limits::rate_limits;
pub(crate) use self::providers::may_follow_an_effect;
pub use self::reply::Reply;
pub use self::rule::Rule;
pub(crate) use self::scope::Scope;
pub(crate) use self::sign::Sign;

/// How one provider reports errors, retry hints and tokens.
///
/// Start your own from the nearest built-in one:
///
/// ```
/// use tower_belay::Kind;
/// use tower_belay_http::{Dialect, Rule};
///
/// // This service answers 200 with {"result": {"state": "BUSY", "why": "..."}}.
/// let maps = Dialect::http()
///     .fails_unless("result/state", "\"OK\"")
///     .message_at("result/why")
///     .rule(Rule::new(Kind::Overloaded).code(&["BUSY"]));
///
/// let reply = http::Response::new(r#"{"result": {"state": "BUSY", "why": "rush hour"}}"#.into());
/// assert_eq!(maps.read(&reply).unwrap_err().to_string(), "overloaded: rush hour");
/// ```
#[derive(Clone)]
pub struct Dialect(Arc<Table>);

#[derive(Clone)]
struct Table {
    name: &'static str,
    /// A model's calls are repeatable, use tokens, and have answers whose shape we know.
    is_model: bool,
    rules: Vec<Rule>,
    fails_when: Vec<Sign>,
    code_paths: Vec<&'static str>,
    message_paths: Vec<&'static str>,
    takes_stream_options: bool,
    /// Where a key goes, unless it is a bearer token.
    key_header: Option<&'static str>,
    counts_cache_reads: bool,
    /// What a reader has made of the table. An edit throws it away.
    compiled: OnceLock<Arc<dyn Any + Send + Sync>>,
}

// What a reader has made is set once and whole, so a panic cannot leave half of it.
impl RefUnwindSafe for Table {}

impl Dialect {
    /// The name of the built-in dialect that this is, or extends.
    pub fn name(&self) -> &str {
        self.0.name
    }

    /// Adds a rule, which is tried before all those added so far.
    #[must_use]
    pub fn rule(self, rule: Rule) -> Self {
        self.before(&[rule])
    }

    /// Treats a 2xx as an error if it has a value at `path` other than `ok`, written in JSON. That
    /// value is then the error's code. A path is keys joined by `/`, with `*` for any element.
    #[must_use]
    pub fn fails_unless(self, path: &'static str, ok: &'static str) -> Self {
        self.code_at(path).edit(|table| table.fails_when.push(Sign::IsNot(path, ok)))
    }

    /// Also looks for an error's code at `path`.
    #[must_use]
    pub fn code_at(self, path: &'static str) -> Self {
        self.edit(|table| table.code_paths.push(path))
    }

    /// Looks for an error's message at `path` first.
    #[must_use]
    pub fn message_at(self, path: &'static str) -> Self {
        self.edit(|table| table.message_paths.push(path))
    }

    /// Whether this is a model's dialect: its calls are repeatable, and use tokens.
    pub fn is_model(&self) -> bool {
        self.0.is_model
    }

    /// Whether input that is read from the provider's cache counts towards its limit on tokens a minute.
    pub fn counts_cache_reads(&self) -> bool {
        self.0.counts_cache_reads
    }

    pub(crate) fn key_header(&self) -> Option<&'static str> {
        self.0.key_header
    }

    /// Whether a 2xx can be a failure.
    pub(crate) fn reads_successes(&self) -> bool {
        !self.0.fails_when.is_empty()
    }

    pub(crate) fn is_error(&self, status: StatusCode) -> bool {
        let redirect = status.is_redirection() && status != StatusCode::NOT_MODIFIED;
        status.as_u16() >= 400 || (redirect && self.0.is_model)
    }

    /// How an error shows under a 200.
    pub(crate) fn fails_when(&self) -> &[Sign] {
        &self.0.fails_when
    }

    pub(crate) fn takes_stream_options(&self) -> bool {
        self.0.takes_stream_options
    }

    /// What `compile` makes of this dialect. It runs once, so every caller must give the same one.
    pub(crate) fn compiled<T: Any + Send + Sync>(&self, compile: fn(&Self) -> T) -> &T {
        let compiled = self.0.compiled.get_or_init(|| Arc::new(compile(self)));
        compiled.downcast_ref().expect("there is one reader of answers")
    }

    fn blank(is_model: bool, fails_when: &[Sign]) -> Self {
        Self(Arc::new(Table {
            name: "",
            is_model,
            rules: Vec::new(),
            fails_when: fails_when.to_vec(),
            code_paths: Vec::new(),
            message_paths: Vec::new(),
            takes_stream_options: true,
            key_header: None,
            counts_cache_reads: true,
            compiled: OnceLock::new(),
        }))
    }

    fn named_as(self, name: &'static str) -> Self {
        self.edit(|table| table.name = name)
    }

    fn before(self, rules: &[Rule]) -> Self {
        self.edit(|table| drop(table.rules.splice(..0, rules.iter().cloned())))
    }

    fn edit(mut self, change: impl FnOnce(&mut Table)) -> Self {
        let table = Arc::make_mut(&mut self.0);
        table.compiled.take();
        change(table);
        self
    }
}

impl fmt::Debug for Dialect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Dialect").field(&self.0.name).finish()
    }
}
