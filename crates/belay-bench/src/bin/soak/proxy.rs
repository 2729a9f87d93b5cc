//! `belay serve`, as a process.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::Duration;

use anyhow::ensure;
use tempfile::TempDir;

use crate::backends::Backends;

/// Of each first backend.
pub(crate) const PERMITS: usize = 12;

pub(crate) struct Proxy {
    pub(crate) url: String,
    process: Child,
    folder: TempDir,
    config: String,
}

pub(crate) fn token(client: &str) -> String {
    format!("{client}-0123456789abcdef")
}

impl Proxy {
    pub(crate) async fn start(
        program: &Path,
        backends: &Backends,
        redis: Option<String>,
    ) -> anyhow::Result<Self> {
        let (folder, address) =
            (tempfile::tempdir()?, std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?);
        let mut config = include_str!("belay.toml")
            .replace("{listen}", &address.to_string())
            .replace("{exact}", &backends.exact.url)
            .replace("{rough}", &backends.rough.url)
            .replace("{tools}", &backends.tools_url)
            .replace("{permits}", &PERMITS.to_string());
        if redis.is_some() {
            config += &format!("[redis]\nurl_env = 'REDIS'\nprefix = 'soak{}'", std::process::id());
        }
        let file = |name| folder.path().join(name);
        fs::write(file("ca.pem"), &backends.certificate)?;
        write_settings(folder.path(), &config, 0)?;
        let process = Command::new(program)
            .args(["serve", "--config"])
            .arg(file("belay.toml"))
            .env_clear()
            .envs(
                ["admin", "exact", "rough", "key", "other_key"]
                    .map(|it| (it.to_uppercase(), token(it))),
            )
            .envs(["SINK", "OTEL_EXPORTER_OTLP_ENDPOINT"].map(|it| (it, backends.sink.url(""))))
            .envs(redis.map(|url| ("REDIS", url)))
            .env("SSL_CERT_FILE", file("ca.pem"))
            .stdout(File::create(file("access.log"))?)
            .stderr(File::create(file("log"))?)
            .spawn()?;
        let mut proxy = Self { url: format!("http://{address}"), process, folder, config };
        while tokio::net::TcpStream::connect(address).await.is_err() {
            ensure!(
                proxy.process.try_wait()?.is_none(),
                "{}",
                fs::read_to_string(proxy.file("log"))?
            );
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(proxy)
    }

    pub(crate) fn id(&self) -> u32 {
        self.process.id()
    }

    pub(crate) fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Each reload has another key and another limit, and every fifth has a mistake.
    pub(crate) fn reload(&self, number: u32) -> anyhow::Result<()> {
        write_settings(
            self.folder.path(),
            if number % 5 == 4 { "listen =" } else { &self.config },
            number,
        )?;
        self.signal("-HUP")
    }

    pub(crate) async fn stop(&mut self) -> anyhow::Result<()> {
        self.signal("-TERM")?;
        // Its last traces and alerts go to a server on this thread.
        while self.process.try_wait()?.is_none() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        ensure!(self.process.wait()?.success(), "{}", fs::read_to_string(self.file("log"))?);
        Ok(())
    }

    fn signal(&self, name: &str) -> anyhow::Result<()> {
        let sent =
            Command::new("sh").arg("-c").arg(format!("kill {name} {}", self.id())).status()?;
        ensure!(sent.success(), "the proxy has gone");
        Ok(())
    }
}

fn write_settings(folder: &Path, config: &str, number: u32) -> std::io::Result<()> {
    fs::write(folder.join("key"), token(&number.to_string()))?;
    fs::write(
        folder.join("belay.toml"),
        config.replace("{max_tokens}", &(2_000_000_000 + number).to_string()),
    )
}

impl Drop for Proxy {
    fn drop(&mut self) {
        _ = self.process.kill();
    }
}
