//! `belay mcp`: one MCP server, protected, on standard input and output.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::num::{NonZeroU32, NonZeroU64, NonZeroUsize};
use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use tokio::net::TcpListener;
use tokio::process::Command;
use tokio::sync::watch;
use tower::{Layer, service_fn};
use tower_belay::{Kind, Run};
use tower_belay_http::mcp::{ChildServer, McpLayer, RemoteServer, Replica};

use crate::app::App;
use crate::chains::configure;
use crate::config::{Config, Effect, Secret, Span, Tool, Url};
use crate::reload_state::ReloadState;
use crate::transport::{self, Transport};
use crate::{listener, signals};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("server").required(true))]
pub(crate) struct Args {
    /// The command that starts the server, after `--`.
    #[arg(group = "server", trailing_var_arg = true)]
    command: Vec<OsString>,
    /// The URL of a remote server, in place of a command.
    #[arg(long, group = "server")]
    url: Option<String>,
    /// The environment variable that holds the remote server's key.
    #[arg(long, value_name = "VARIABLE", conflicts_with = "command")]
    api_key_env: Option<String>,
    /// The header for that key, if it is not a bearer token.
    #[arg(long, value_name = "NAME", requires = "api_key_env")]
    api_key_header: Option<String>,
    /// A further header for the remote server.
    #[arg(long, value_name = "NAME: VALUE", conflicts_with = "command")]
    header: Vec<String>,
    /// With `false`, no tool is retried. With `true`, those marked as idempotent are too.
    #[arg(long, value_name = "BOOL")]
    trusted: Option<bool>,
    /// Tools that may be retried, whatever the server says. `*` stands for any text.
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    repeatable: Vec<String>,
    /// Tools that are never sent twice, whatever the server says.
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    once: Vec<String>,
    /// How long a call may go without an answer or progress.
    #[arg(long, value_name = "TIME", default_value = "10m")]
    timeout: Span,
    /// The same for some tools, as in `build_*=30m`.
    #[arg(long, value_name = "PATTERN=TIME")]
    tool_timeout: Vec<String>,
    /// The most that progress can extend a call to [default: 1h]
    #[arg(long, value_name = "TIME")]
    max_time: Option<Span>,
    /// How long a write is refused after the same one's reply was lost [default: 10m]
    #[arg(long, value_name = "TIME")]
    doubt_lasts: Option<Span>,
    /// Refuses a call that has given the same result so many times.
    #[arg(long, value_name = "N")]
    max_repeats: Option<NonZeroU32>,
    /// The most calls to tools in all.
    #[arg(long, value_name = "N")]
    max_calls: Option<NonZeroU64>,
    /// The most bytes in one message.
    #[arg(long, value_name = "N", default_value = "33554432")]
    max_message_bytes: NonZeroUsize,
    /// The environment variable that holds the URL of a webhook for alerts.
    #[arg(long, value_name = "VARIABLE")]
    alert_url_env: Vec<String>,
    /// Serves /status and /metrics on this loopback address, such as 127.0.0.1:9090.
    #[arg(long, value_name = "ADDRESS")]
    status: Option<SocketAddr>,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<()> {
    let is_local = args.status.is_none_or(|it| it.ip().is_loopback());
    ensure!(is_local, "--status: the page needs no token, so give a loopback address");
    let alerts = args.alert_url_env.iter().map(|name| secret("--alert-url-env", name));
    let config = Config::for_monitoring(args.status, alerts.collect::<anyhow::Result<_>>()?);
    let nowhere = Transport::new(service_fn(async |_| Err(Kind::NotFound.into())));
    let (state, name) = (ReloadState::start(&config, nowhere).await?, args.name());

    let events = state.monitor.events(&name);
    let replica = Replica::new(&*name).timeout(args.timeout.0).events(events.clone());
    let layer = configure(McpLayer::new(replica), &args.tool()?)?
        .events(&name, events)
        .max_message(args.max_message_bytes.get());
    let run =
        args.max_calls.iter().fold(Run::builder(), |it, most| it.max_calls(most.get())).build()?;
    let stop = signals::stop()?;
    let server = match args.remote()? {
        Some(remote) => layer.layer(remote),
        None => layer.layer(args.child()?),
    };
    if let Some(address) = args.status {
        state.monitor.watch(&name, run.budget());
        show_status(address, App::new(config, state.clone(), None)?).await;
    }
    tokio::spawn(async move {
        stop.await;
        layer.stop();
    });
    run.scope(server.serve(tokio::io::stdin(), tokio::io::stdout())).await?;
    state.stop().await
}

/// Two clients may start the same command, and the second must work all the same.
async fn show_status(address: SocketAddr, app: std::sync::Arc<App>) {
    match TcpListener::bind(address).await {
        Ok(listener) => {
            tracing::info!(
                "the status is at http://{}/status",
                listener.local_addr().unwrap_or(address)
            );
            tokio::spawn(listener::serve(
                listener,
                watch::channel(app).1,
                std::future::pending::<()>(),
            ));
        }
        Err(error) => tracing::warn!("--status: cannot use {address}: {error}"),
    }
}

impl Args {
    /// Neither arguments nor a URL's path are used, as they may hold a key.
    fn name(&self) -> String {
        let host = self
            .url
            .as_ref()
            .and_then(|it| Some(it.trim().parse::<http::Uri>().ok()?.host()?.into()));
        let program =
            || Some(Path::new(self.command.first()?).file_name()?.to_string_lossy().into());
        host.or_else(program).unwrap_or("mcp".into())
    }

    fn tool(&self) -> anyhow::Result<Tool> {
        let Self { trusted, max_time, doubt_lasts, max_repeats, .. } = *self;
        let mut tool = Tool { trusted, max_time, doubt_lasts, max_repeats, ..Tool::default() };
        for (patterns, effect) in
            [(&self.repeatable, Effect::Repeatable), (&self.once, Effect::Once)]
        {
            for pattern in patterns {
                tool.tools.entry(pattern.trim().into()).or_default().effect = Some(effect);
            }
        }
        for setting in &self.tool_timeout {
            let (pattern, time) =
                setting.rsplit_once('=').context("--tool-timeout: write PATTERN=TIME")?;
            let time = time.trim().parse().map_err(|why| anyhow!("--tool-timeout: {why}"))?;
            tool.tools.entry(pattern.trim().into()).or_default().timeout = Some(time);
        }
        Ok(tool)
    }

    fn child(&self) -> anyhow::Result<ChildServer> {
        // The URL is not repeated, as it may hold a key.
        anyhow::ensure!(
            !self.command[0].to_string_lossy().contains("://"),
            "give a server's URL after --url"
        );
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]);
        ChildServer::start(command).with_context(|| format!("cannot start {:?}", self.name()))
    }

    fn remote(&self) -> anyhow::Result<Option<RemoteServer>> {
        let Some(url) = self.url.clone() else { return Ok(None) };
        let mut endpoint = Url::try_from(url).map_err(|why| anyhow!("--url: {why}"))?.endpoint;
        for header in &self.header {
            let (name, value) = header.split_once(':').context("--header: write NAME: VALUE")?;
            endpoint = endpoint.plain_header(name.trim(), value).context("--header")?;
        }
        if let Some(variable) = &self.api_key_env {
            let key = secret("--api-key-env", variable)?.value;
            endpoint = match &self.api_key_header {
                Some(header) => endpoint.header(header, &key)?,
                None => endpoint.bearer(&key)?,
            };
        }
        Ok(Some(RemoteServer::new(endpoint, transport::new()?)))
    }
}

/// It is read here and not by clap, whose errors would repeat a key that was given by mistake.
fn secret(option: &str, variable: &str) -> anyhow::Result<Secret> {
    Secret::try_from(variable.to_owned()).map_err(|why| anyhow!("{option}: {why}"))
}
