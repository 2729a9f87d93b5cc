use std::env::{self, VarError};
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::PathBuf;

use anyhow::{Context, bail};
use clap::Parser;
use tower_belay::Run;
use tower_belay_agent::checkpoint::{Checkpoint, SqliteStore};
use tower_belay_http::Endpoint;
use tower_belay_monitor::{Monitor, Webhook};

use crate::models::Llm;

/// Summarises documents through a primary model and its backups.
///
/// With no INPUT it runs a demonstration, which needs no key and no network.
#[derive(Parser)]
pub(crate) struct Args {
    /// A folder of text files, or a file with a URL on each line and, after it, an optional mirror.
    #[arg(requires = "llms")]
    pub(crate) input: Option<PathBuf>,

    /// A model and its OpenAI-compatible base URL, as in local@http://127.0.0.1:8081/v1. The first
    /// is the primary. Keys are optional, in LLM_KEY_1, LLM_KEY_2 and so on.
    #[arg(long = "llm", value_name = "MODEL@URL", requires = "input")]
    #[allow(rustdoc::bare_urls)]
    llms: Vec<String>,

    /// How many documents to work on at once.
    #[arg(long, value_name = "N", default_value = "4", requires = "input")]
    pub(crate) concurrency: NonZeroUsize,

    /// The most tokens that the whole run may spend. Without it, spend is counted and not limited.
    #[arg(long, value_name = "N", requires = "input")]
    pub(crate) max_tokens: Option<NonZeroU64>,

    /// Saves progress in this SQLite file, so that the same command resumes an unfinished run.
    #[arg(long, value_name = "FILE", requires = "input")]
    pub(crate) checkpoint: Option<PathBuf>,

    /// Posts alerts, summaries and the report to this URL: Slack, Feishu or WeCom, going by its
    /// host, or else generic JSON. It is a secret, so prefer the variable WEBHOOK_URL. A Feishu
    /// bot's signing secret goes in FEISHU_SECRET.
    #[arg(long, value_name = "URL", requires = "input")]
    webhook: Option<String>,

    /// Prints the report as one JSON object.
    #[arg(long)]
    pub(crate) json: bool,
}

impl Args {
    pub(crate) fn run(&self) -> anyhow::Result<Run> {
        Ok(self.max_tokens.iter().fold(Run::builder(), |run, n| run.max_tokens(n.get())).build()?)
    }

    pub(crate) async fn open_checkpoint(&self, run: &Run) -> anyhow::Result<Option<Checkpoint>> {
        let Some(file) = &self.checkpoint else { return Ok(None) };
        Ok(Some(Checkpoint::open(SqliteStore::open(file).await?, "nightly", run).await?))
    }

    pub(crate) fn monitor(&self) -> anyhow::Result<Monitor> {
        let Some(url) = self.webhook_url() else { return Ok(Monitor::builder().start()?) };
        let webhook = match variable("FEISHU_SECRET") {
            Some(secret) => Webhook::feishu(&url, Some(&secret)),
            None => Webhook::new(&url),
        };
        Ok(Monitor::builder().receiver(webhook.context("--webhook")?).start()?)
    }

    pub(crate) fn has_webhook(&self) -> bool {
        self.webhook_url().is_some()
    }

    fn webhook_url(&self) -> Option<String> {
        self.webhook.clone().or_else(|| variable("WEBHOOK_URL"))
    }

    pub(crate) fn llms(&self) -> anyhow::Result<Vec<Llm>> {
        let mut llms: Vec<Llm> = Vec::new();
        // Errors give the position, not the text, as a URL can hold a key.
        for (number, text) in (1..).zip(&self.llms) {
            let mut llm = parse(text, number).with_context(|| format!("--llm number {number}"))?;
            if llms.iter().any(|earlier| earlier.name == llm.name) {
                llm.name = format!("{} #{number}", llm.name);
            }
            llms.push(llm);
        }
        Ok(llms)
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.trim().is_empty())
}

fn parse(text: &str, number: usize) -> anyhow::Result<Llm> {
    // Both a model's name and a URL can hold an `@` of their own.
    let at = text.find("://").and_then(|scheme_end| text[..scheme_end].rfind('@'));
    let Some(at @ 1..) = at else {
        bail!("expected MODEL@URL, as in local@http://127.0.0.1:8081/v1");
    };
    let (model, url) = (&text[..at], &text[at + 1..]);
    let endpoint = Endpoint::new(url)?.model(model);

    let variable = format!("LLM_KEY_{number}");
    let endpoint = match env::var(&variable) {
        Ok(key) if !key.trim().is_empty() => endpoint.bearer(&key).context(variable)?,
        Ok(_) | Err(VarError::NotPresent) => endpoint,
        Err(VarError::NotUnicode(_)) => bail!("{variable} is not text"),
    };
    Ok(Llm { name: model.to_owned(), endpoint })
}
