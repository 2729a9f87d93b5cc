//! The configuration file, key for key.

mod checks;
mod load;
mod values;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::num::{NonZeroU8, NonZeroU32, NonZeroU64, NonZeroUsize};
use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;
use tower_belay::{Hedge, Kind, Quality};
use tower_belay_http::{Dialect, ModelApi};

pub(crate) use self::load::read_key;
pub(crate) use self::values::{Factor, Money, Secret, Span, Url};

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct Config {
    #[serde(deserialize_with = "values::address")]
    listen: Option<SocketAddr>,
    pub(crate) client_tokens_env: Vec<values::Token>,
    pub(crate) clients: BTreeMap<String, Client>,
    pub(crate) access_log: bool,
    pub(crate) limits: Limits,
    pub(crate) defaults: Defaults,
    pub(crate) backends: BTreeMap<String, Backend>,
    pub(crate) pools: BTreeMap<String, Pool>,
    pub(crate) routes: BTreeMap<String, Route>,
    pub(crate) tools: BTreeMap<String, Tool>,
    pub(crate) budget: Budget,
    pub(crate) alerts: Vec<Alert>,
    pub(crate) redis: Option<Redis>,
}

impl Config {
    pub(crate) fn listen(&self) -> SocketAddr {
        self.listen.unwrap_or(([127, 0, 0, 1], 8080).into())
    }

    /// The backends behind a name in a chain: a pool's, or else the one of that name.
    pub(crate) fn members<'a>(&'a self, name: &'a String) -> &'a [String] {
        self.pools.get(name).map_or(std::slice::from_ref(name), |pool| &pool.backends)
    }

    pub(crate) fn is_mcp(&self, tool: &Tool) -> bool {
        let members = tool.backends.iter().flat_map(|name| self.members(name));
        members.filter_map(|it| self.backends.get(it)).any(Backend::is_mcp)
    }

    /// All that `belay mcp` needs: its alerts, and where to show its status.
    pub(crate) fn for_monitoring(listen: Option<SocketAddr>, alerts: Vec<Secret>) -> Self {
        let alert = |url_env| Alert { url_env, format: None, secret_env: None };
        Self { listen, alerts: alerts.into_iter().map(alert).collect(), ..Self::default() }
    }

    /// Those of the overall budget, of each run, and of each client.
    fn caps(&self) -> impl Iterator<Item = Caps> {
        let runs = self.budget.run.iter().map(RunBudget::caps);
        runs.chain([self.budget.caps()]).chain(self.clients.values().map(Client::caps))
    }

    /// Whether it has a limit by the month or for ever.
    fn has_long_limit(&self) -> bool {
        let mut caps = self.clients.values().map(Client::caps).chain([self.budget.caps()]);
        self.budget.period != Period::Day && caps.any(|it| it != Caps::default())
    }

    pub(crate) fn limits_money(&self) -> bool {
        self.caps().any(|caps| caps.money.is_some())
    }

    /// The model that is set for a backend, or for the backend of which `member` is one key.
    pub(crate) fn model_of(&self, member: &str) -> Option<&str> {
        let backend =
            self.backends.get(member).or_else(|| self.backends.get(member.rsplit_once('#')?.0));
        backend?.model.as_deref()
    }

    /// Whether a stream's true count of tokens matters to anybody.
    pub(crate) fn needs_usage(&self) -> bool {
        let is_shown =
            self.access_log || !self.clients.is_empty() || self.budget.state_file.is_some();
        is_shown || self.caps().any(|caps| caps.tokens.or(caps.money).is_some())
    }
}

/// The limits of one budget.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Caps {
    pub(crate) calls: Option<u64>,
    pub(crate) tokens: Option<u64>,
    pub(crate) money: Option<u64>,
}

macro_rules! has_caps {
    ($($table:ty),*) => {$(
        impl $table {
            pub(crate) fn caps(&self) -> Caps {
                let [calls, tokens] = [self.max_calls, self.max_tokens].map(|it| it.map(NonZeroU64::get));
                Caps { calls, tokens, money: self.max_money.map(|it| it.0) }
            }
        }
    )*};
}

has_caps!(Budget, RunBudget, Client);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Client {
    pub(crate) token_env: Secret,
    /// The routes and tools that it may use, if not all.
    pub(crate) routes: Option<Vec<String>>,
    max_calls: Option<NonZeroU64>,
    max_tokens: Option<NonZeroU64>,
    max_money: Option<Money>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct Limits {
    max_body_bytes: Option<NonZeroUsize>,
    max_buffered_bytes: Option<NonZeroUsize>,
    pub(crate) max_held_bytes: NonZeroUsize,
    pub(crate) max_event_bytes: NonZeroUsize,
    pub(crate) max_requests: NonZeroU32,
    pub(crate) header_timeout: Span,
    pub(crate) body_timeout: Span,
    pub(crate) write_timeout: Span,
    pub(crate) drain_timeout: Span,
}

impl Limits {
    /// By default, there is room for at least one body of the largest size.
    pub(crate) fn max_buffered_bytes(&self) -> NonZeroUsize {
        self.max_buffered_bytes.unwrap_or(mebibytes(256).max(self.max_body_bytes()))
    }

    /// By default, what Anthropic takes, if that can be held.
    pub(crate) fn max_body_bytes(&self) -> NonZeroUsize {
        self.max_body_bytes
            .unwrap_or(self.max_buffered_bytes.map_or(mebibytes(32), |it| it.min(mebibytes(32))))
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_body_bytes: None,
            max_buffered_bytes: None,
            max_held_bytes: mebibytes(32),
            max_event_bytes: mebibytes(8),
            max_requests: const { NonZeroU32::new(2_048).expect("not zero") },
            header_timeout: seconds(10),
            body_timeout: seconds(60),
            write_timeout: seconds(60),
            drain_timeout: seconds(30),
        }
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct Defaults {
    pub(crate) attempts: Option<NonZeroU8>,
    pub(crate) timeout: Option<Span>,
    pub(crate) rivals: Option<bool>,
    pub(crate) first_token_timeout: Option<Span>,
    pub(crate) idle_timeout: Span,
    pub(crate) content_timeout: Span,
    pub(crate) breaker_failures: Option<NonZeroU32>,
    pub(crate) breaker_cooldown: Option<Span>,
    pub(crate) max_wait_with_backup: Option<Span>,
}

impl Default for Defaults {
    fn default() -> Self {
        Self {
            attempts: None,
            timeout: None,
            rivals: None,
            first_token_timeout: None,
            idle_timeout: seconds(60),
            content_timeout: seconds(300),
            breaker_failures: None,
            breaker_cooldown: None,
            max_wait_with_backup: None,
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Backend {
    pub(crate) url: Url,
    #[serde(default, deserialize_with = "values::dialect")]
    pub(crate) dialect: Option<Dialect>,
    pub(crate) model: Option<String>,
    #[serde(default, deserialize_with = "values::one_or_more")]
    api_key_env: Vec<Secret>,
    pub(crate) api_key_file: Option<PathBuf>,
    pub(crate) api_key_header: Option<String>,
    #[serde(default)]
    pub(crate) headers: BTreeMap<String, String>,
    #[serde(default)]
    pub(crate) pass_headers: Vec<String>,
    pub(crate) quality: Option<Quality>,
    pub(crate) input_price: Option<Money>,
    pub(crate) output_price: Option<Money>,
    pub(crate) cache_read_price: Option<Money>,
    pub(crate) cache_write_price: Option<Money>,
    pub(crate) hour_cache_write_price: Option<Money>,
    pub(crate) search_price: Option<Money>,
    pub(crate) long_context: Option<LongContext>,
    #[serde(default)]
    pub(crate) price_factors: PriceFactors,
    pub(crate) call_price: Option<Money>,
    pub(crate) max_concurrent: Option<NonZeroU32>,
    pub(crate) requests_per_minute: Option<NonZeroU64>,
    pub(crate) tokens_per_minute: Option<NonZeroU64>,
    pub(crate) count_cache_reads: Option<bool>,
    pub(crate) max_queue: Option<usize>,
    pub(crate) max_queue_wait: Option<Span>,
    #[serde(default, deserialize_with = "values::apis")]
    pub(crate) speaks: Vec<ModelApi>,
    #[serde(default)]
    pub(crate) prefill: bool,
    #[serde(default)]
    pub(crate) refuses: Vec<String>,
    #[serde(default)]
    pub(crate) sets: BTreeMap<String, serde_json::Value>,
    pub(crate) max_output_tokens: Option<NonZeroU64>,
    pub(crate) default_output_tokens: Option<NonZeroU64>,
    // Written out, because serde cannot both flatten a struct and refuse unknown keys.
    attempts: Option<NonZeroU8>,
    timeout: Option<Span>,
    rivals: Option<bool>,
    first_token_timeout: Option<Span>,
    idle_timeout: Option<Span>,
    content_timeout: Option<Span>,
    breaker_failures: Option<NonZeroU32>,
    breaker_cooldown: Option<Span>,
    max_wait_with_backup: Option<Span>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct LongContext {
    pub(crate) above: u64,
    pub(crate) input_price: Money,
    pub(crate) output_price: Money,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct PriceFactors {
    pub(crate) fast: Option<Factor>,
    pub(crate) priority: Option<Factor>,
    pub(crate) flex: Option<Factor>,
}

impl Backend {
    pub(crate) fn is_mcp(&self) -> bool {
        self.dialect.as_ref().is_some_and(|it| it.name() == "mcp")
    }

    /// Each key makes a backend of its own. Of several, they are called `NAME#1`, `NAME#2` and so on.
    pub(crate) fn keys(&self, name: &str) -> Vec<(String, Option<&Secret>)> {
        match &self.api_key_env[..] {
            [] | [_] => vec![(name.into(), self.api_key_env.first())],
            keys => (1..)
                .zip(keys)
                .map(|(number, key)| (format!("{name}#{number}"), Some(key)))
                .collect(),
        }
    }

    pub(crate) fn settings(&self, defaults: &Defaults) -> Defaults {
        Defaults {
            attempts: self.attempts.or(defaults.attempts),
            timeout: self.timeout.or(defaults.timeout),
            rivals: self.rivals.or(defaults.rivals),
            first_token_timeout: self.first_token_timeout.or(defaults.first_token_timeout),
            idle_timeout: self.idle_timeout.unwrap_or(defaults.idle_timeout),
            content_timeout: self.content_timeout.unwrap_or(defaults.content_timeout),
            breaker_failures: self.breaker_failures.or(defaults.breaker_failures),
            breaker_cooldown: self.breaker_cooldown.or(defaults.breaker_cooldown),
            max_wait_with_backup: self.max_wait_with_backup.or(defaults.max_wait_with_backup),
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Route {
    pub(crate) backends: Vec<String>,
    #[serde(default)]
    pub(crate) stream: Stream,
    pub(crate) resume_prompt: Option<String>,
    #[serde(default)]
    pub(crate) also_on: Vec<Kind>,
    #[serde(default)]
    pub(crate) never_on: Vec<Kind>,
    pub(crate) keep_alive: Option<Span>,
    #[serde(default)]
    pub(crate) repair: bool,
    #[serde(default)]
    pub(crate) unstick: bool,
    pub(crate) max_repeats: Option<u32>,
    pub(crate) last_good: Option<Span>,
    pub(crate) default_answer: Option<String>,
    #[serde(default, deserialize_with = "values::hedge")]
    pub(crate) hedge_after: Option<Hedge>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Pool {
    pub(crate) backends: Vec<String>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Stream {
    #[default]
    Live,
    Whole,
    Resume,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Tool {
    pub(crate) backends: Vec<String>,
    /// Without it, each request's method and `Idempotency-Key` decide.
    pub(crate) effect: Option<Effect>,
    #[serde(default, deserialize_with = "values::hedge")]
    pub(crate) hedge_after: Option<Hedge>,
    // The rest are for MCP servers.
    pub(crate) trusted: Option<bool>,
    pub(crate) max_time: Option<Span>,
    pub(crate) doubt_lasts: Option<Span>,
    pub(crate) max_repeats: Option<NonZeroU32>,
    /// By name or pattern.
    #[serde(default)]
    pub(crate) tools: BTreeMap<String, McpTool>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct McpTool {
    pub(crate) effect: Option<Effect>,
    pub(crate) timeout: Option<Span>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Effect {
    Repeatable,
    Once,
}

impl From<Effect> for tower_belay::Effect {
    fn from(effect: Effect) -> Self {
        match effect {
            Effect::Repeatable => Self::Repeatable,
            Effect::Once => Self::Once,
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct Budget {
    pub(crate) period: Period,
    max_calls: Option<NonZeroU64>,
    max_tokens: Option<NonZeroU64>,
    max_money: Option<Money>,
    pub(crate) assumed_output_tokens: Option<u64>,
    pub(crate) strict_estimates: bool,
    pub(crate) state_file: Option<PathBuf>,
    /// For a limit that has to outlast a restart, and has been given nowhere to do so.
    #[serde(skip)]
    pub(crate) default_state_file: Option<PathBuf>,
    /// For tools' requests in doubt, while there is no state file for them to be kept beside.
    #[serde(skip)]
    pub(crate) notes_file: Option<PathBuf>,
    pub(crate) run: Option<RunBudget>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Period {
    #[default]
    Day,
    Month,
    Forever,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct RunBudget {
    max_calls: Option<NonZeroU64>,
    max_tokens: Option<NonZeroU64>,
    max_money: Option<Money>,
    pub(crate) lasts: Option<Span>,
}

#[derive(PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Alert {
    url_env: Secret,
    format: Option<AlertFormat>,
    secret_env: Option<Secret>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum AlertFormat {
    Json,
    Slack,
    Feishu,
    Wecom,
}

#[derive(PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Redis {
    pub(crate) url_env: Secret,
    #[serde(default = "default_prefix")]
    pub(crate) prefix: String,
    #[serde(default)]
    pub(crate) fail_open: bool,
}

fn default_prefix() -> String {
    "belay".into()
}

const fn seconds(seconds: u64) -> Span {
    Span(Duration::from_secs(seconds))
}

const fn mebibytes(mebibytes: usize) -> NonZeroUsize {
    NonZeroUsize::new(mebibytes << 20).expect("not zero")
}
