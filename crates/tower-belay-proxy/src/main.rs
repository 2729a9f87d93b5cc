//! `belay`: the tower-belay stack behind a base URL. It only configures and wires the library.

mod app;
mod chains;
mod check;
mod config;
mod guard;
mod listener;
mod socket;
mod spending;
mod transport;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use clap::Parser;
use tokio::net::TcpListener;
use tower_belay_fleet::Fleet;
use tower_belay_monitor::Monitor;
use tracing::Level;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::prelude::*;

use crate::config::Config;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A proxy that gives any agent retries, breakers, fallback and budgets.
#[derive(Parser)]
#[command(name = "belay", version)]
enum Command {
    /// Runs the proxy.
    Serve(File),
    /// Validates a configuration, and prints each route's chain and worst case.
    Check(File),
}

#[derive(clap::Args)]
struct File {
    /// The configuration, in TOML.
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
}

// One thread carries thousands of model calls, and spares each of them the hand-offs between more.
#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let command = Command::parse();
    let (Command::Serve(file) | Command::Check(file)) = &command;
    let result = async {
        let config = Config::load(&file.config)?;
        match command {
            Command::Serve(_) => serve(config).await,
            Command::Check(_) => Ok(write!(io::stdout(), "{}", check::describe(&config)?)?),
        }
    };
    let Err(error) = result.await else { return ExitCode::SUCCESS };
    eprintln!("belay: {}: {error:#}", file.config.display());
    ExitCode::FAILURE
}

async fn serve(config: Config) -> anyhow::Result<()> {
    // Spans would cost every request something, and nothing here exports them.
    let lines = filter_fn(|it| it.is_event() && *it.level() <= Level::INFO)
        .with_max_level_hint(Level::INFO);
    tracing_subscriber::registry()
        .with(lines)
        .with(tracing_subscriber::fmt::layer().with_ansi(false).with_writer(io::stderr))
        .init();
    // A stream holds two sockets, and the usual soft limit is 1,024.
    _ = rlimit::increase_nofile_limit(1 << 20);

    let webhooks = config.webhooks()?.into_iter();
    let monitor =
        webhooks.fold(Monitor::builder().prometheus(), |it, hook| it.receiver(hook)).start()?;
    let fleet = match &config.redis {
        Some(redis) => Some(
            Fleet::builder(&redis.url_env.value)
                .prefix(&redis.prefix)
                .connect()
                .await
                .context("redis.url_env")?,
        ),
        None => None,
    };
    let app = app::build(&config, &monitor, fleet.as_ref())?;

    let stop = listener::stop_signal()?;
    let listener = TcpListener::bind(config.listen()).await;
    let listener = listener
        .with_context(|| format!("listen: cannot use {}; choose another port", config.listen()))?;
    tracing::info!("listening on http://{}", listener.local_addr()?);
    listener::serve(listener, app, &config.limits, stop).await;

    if let Some(fleet) = fleet {
        fleet.shutdown().await;
    }
    monitor.shutdown(Duration::from_secs(5)).await;
    Ok(())
}
