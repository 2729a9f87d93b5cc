//! `belay`: the tower-belay stack behind a base URL. It only configures and wires the library.

mod access_log;
mod app;
mod backends;
mod chains;
mod check;
mod config;
mod cutoff;
mod demo;
mod guard;
mod listener;
mod mcp;
mod output;
mod pages;
mod paths;
mod probe;
mod records;
mod reload_state;
mod reply;
mod routes;
mod signals;
mod socket;
mod spending;
mod traces;
mod transport;

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use clap::Parser;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tracing::Level;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::prelude::*;

use crate::app::App;
use crate::config::Config;
use crate::output::Output;
use crate::reload_state::ReloadState;
use crate::traces::Traces;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A proxy that gives any agent retries, breakers, fallback and budgets.
#[derive(Parser)]
#[command(name = "belay", version)]
enum Command {
    /// Runs the proxy. SIGHUP reloads its configuration.
    Serve(File),
    /// Validates a configuration, and prints each route's chain and worst case.
    Check {
        #[command(flatten)]
        file: File,
        /// Also sends each backend one tiny request, to try its key, model and URL.
        #[arg(long)]
        probe: bool,
    },
    /// Protects one MCP server, and serves it on standard input and output.
    Mcp(Box<mcp::Args>),
    /// Shows faults being rescued. It needs no key, file or network.
    Demo {
        /// Acts as the demonstration's MCP server.
        #[arg(long, hide = true)]
        as_server: bool,
    },
}

#[derive(clap::Args)]
struct File {
    /// The configuration, in TOML.
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
}

fn main() -> io::Result<ExitCode> {
    let command = Command::parse();
    // One client has no use for more threads, and would pay for each hop between them.
    let mut runtime = match command {
        Command::Mcp(_) => tokio::runtime::Builder::new_current_thread(),
        _ => tokio::runtime::Builder::new_multi_thread(),
    };
    let runtime = runtime.enable_all().build()?;
    let code = runtime.block_on(run(command));
    // A read of standard input cannot be cancelled.
    runtime.shutdown_background();
    Ok(code)
}

async fn run(command: Command) -> ExitCode {
    let named = |file: &File| file.config.display().to_string();
    let log = Output::new(io::stderr());
    let result = match command {
        Command::Serve(file) => {
            serve(&file.config, log.clone()).await.with_context(|| named(&file))
        }
        Command::Check { file, probe } => {
            check(&file.config, probe).await.with_context(|| named(&file))
        }
        Command::Mcp(args) => {
            start_log(log.clone(), None);
            mcp::run(*args).await
        }
        Command::Demo { as_server: true } => demo::serve(),
        Command::Demo { .. } => demo::run(&mut io::stdout()).await,
    };
    if let Err(error) = &result {
        log.add(format!("belay: {error:#}\n").as_bytes());
    }
    log.finish().await;
    if result.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

async fn check(file: &Path, probes: bool) -> anyhow::Result<()> {
    let config = Config::load(file)?;
    write!(io::stdout(), "{}", check::describe(&config)?)?;
    if probes {
        let (lines, is_well) = probe::probe(&config).await?;
        write!(io::stdout(), "\n{lines}")?;
        ensure!(is_well, "not every backend answered");
    }
    Ok(())
}

async fn serve(file: &Path, log: Output) -> anyhow::Result<()> {
    let config = Config::load(file)?;
    // The exporter's client cannot be made on a thread of the runtime.
    let (traces, trouble) = match tokio::task::spawn_blocking(Traces::from_environment).await? {
        Ok(traces) => (traces, None),
        Err(trouble) => (None, Some(trouble)),
    };
    start_log(log, traces.as_ref());
    trouble.into_iter().for_each(|it| tracing::warn!("no traces are exported: {it:#}"));
    // A stream holds two sockets, and the usual soft limit is 1,024.
    _ = rlimit::increase_nofile_limit(1 << 20);

    let (state, address) = (ReloadState::start(&config, transport::new()?).await?, config.listen());
    let (replace, current) = watch::channel(App::new(config, state.clone(), None)?);
    signals::reload_on_hangup(file.into(), replace)?;
    let stop = signals::stop()?;
    let listener = TcpListener::bind(address).await;
    let listener =
        listener.with_context(|| format!("listen: cannot use {address}; choose another port"))?;
    tracing::info!("listening on http://{}", listener.local_addr()?);
    listener::serve(listener, current, stop).await;
    if let Some(traces) = traces {
        traces.finish().await;
    }
    state.stop().await
}

fn start_log(log: Output, traces: Option<&Traces>) {
    // Spans cost every request something, so there are none unless they are exported.
    let has_spans = traces.is_some();
    let wanted = filter_fn(move |it| (has_spans || it.is_event()) && *it.level() <= Level::INFO);
    let lines = tracing_subscriber::fmt::layer().with_ansi(false).with_writer(log.writer);
    tracing_subscriber::registry()
        .with(traces.map(Traces::layer))
        .with(lines.with_filter(filter_fn(|it| it.is_event())))
        .with(wanted.with_max_level_hint(Level::INFO))
        .init();
}
