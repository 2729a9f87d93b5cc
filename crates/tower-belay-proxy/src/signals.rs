//! Stopping and reloading.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::sync::watch;

use crate::app::App;
use crate::config::Config;

/// Finishes at SIGTERM or Ctrl-C.
pub(crate) fn stop() -> io::Result<impl Future> {
    #[cfg(unix)]
    let mut terminate = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate())?;
    #[cfg(windows)]
    let mut terminate = tokio::signal::windows::ctrl_shutdown()?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = tokio::signal::ctrl_c() => {}
        }
    })
}

/// Reads `file` again at each SIGHUP, or on Windows at Ctrl-Break.
pub(crate) fn reload_on_hangup(file: PathBuf, current: watch::Sender<Arc<App>>) -> io::Result<()> {
    #[cfg(unix)]
    let mut hangups = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::hangup())?;
    #[cfg(windows)]
    let mut hangups = tokio::signal::windows::ctrl_break()?;
    tokio::spawn(async move {
        while hangups.recv().await.is_some() {
            let running = current.borrow().clone();
            match reload(&file, &running) {
                Ok(app) => {
                    current.send_replace(app);
                    tracing::info!("reloaded {}", file.display());
                }
                Err(error) => {
                    tracing::error!(
                        "{} was not reloaded, and the old settings stay: {error:#}",
                        file.display()
                    );
                }
            }
        }
    });
    Ok(())
}

fn reload(file: &Path, running: &App) -> anyhow::Result<Arc<App>> {
    let config = Config::load(file)?;
    config.check_follows(&running.config)?;
    App::new(config, running.state.clone(), Some(running))
}
