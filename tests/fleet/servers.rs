//! Real servers, each on a free loopback port with a folder of its own.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use crate::eventually;

pub(crate) const PASSWORD: &str = "marker-password";
const NOBODY: u32 = 65_534;

pub(crate) fn signal(process: u32, signal: &str) {
    run(Command::new("sh").args(["-c", &format!("kill -{signal} {process}")]));
}

fn run(command: &mut Command) {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}

/// Below the range that the system hands out, so that nothing takes it during a restart.
pub(crate) fn free_port() -> u16 {
    static NEXT: std::sync::atomic::AtomicU16 = std::sync::atomic::AtomicU16::new(0);
    let next = || {
        20_000
            + (std::process::id() % 100) as u16 * 100
            + NEXT.fetch_add(1, std::sync::atomic::Ordering::Relaxed)
    };
    std::iter::repeat_with(next)
        .find(|port| std::net::TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .expect("endless")
}

/// Writes `server.key`, and `server.crt` for localhost, which is its own authority.
fn make_certificate(folder: &Path) {
    let options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 1 -subj /CN=localhost \
                   -addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE -keyout server.key -out server.crt";
    run(Command::new("openssl").args(options.split_whitespace()).current_dir(folder));
}

pub(crate) struct Redis {
    pub(crate) url: String,
    pub(crate) tls_url: String,
    pub(crate) folder: TempDir,
    pub(crate) port: u16,
    options: String,
    process: Child,
}

impl Redis {
    /// It keeps nothing across a restart.
    pub(crate) async fn start() -> Self {
        let (folder, port, tls_port) =
            (tempfile::tempdir().expect("a folder"), free_port(), free_port());
        make_certificate(folder.path());
        let options = format!(
            "--bind 127.0.0.1 --port {port} --requirepass {PASSWORD} --tls-port {tls_port} \
             --tls-cert-file server.crt --tls-key-file server.key --tls-auth-clients no"
        );
        let (url, tls_url) = (
            format!("redis://:{PASSWORD}@127.0.0.1:{port}"),
            format!("rediss://:{PASSWORD}@localhost:{tls_port}"),
        );
        let redis = Self {
            process: Self::spawn(&options, folder.path()),
            url,
            tls_url,
            folder,
            port,
            options,
        };
        redis.wait().await;
        redis
    }

    fn spawn(options: &str, folder: &Path) -> Child {
        let mut command = Command::new("redis-server");
        command
            .args(options.split_whitespace())
            .args(["--save", ""])
            .current_dir(folder)
            .stdout(Stdio::null());
        command.spawn().expect("install redis-server")
    }

    async fn wait(&self) {
        eventually(async || self.ask::<String>(&["PING"]).await.is_ok()).await;
    }

    pub(crate) async fn ask<T: redis::FromRedisValue>(
        &self,
        words: &[&str],
    ) -> redis::RedisResult<T> {
        let mut connection =
            redis::Client::open(&*self.url)?.get_multiplexed_async_connection().await?;
        redis::cmd(words[0]).arg(&words[1..]).query_async(&mut connection).await
    }

    pub(crate) fn signal(&self, name: &str) {
        signal(self.process.id(), name);
    }

    pub(crate) fn kill(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }

    pub(crate) async fn restart(&mut self) {
        self.process = Self::spawn(&self.options, self.folder.path());
        self.wait().await;
    }
}

impl Drop for Redis {
    fn drop(&mut self) {
        self.kill();
    }
}

pub(crate) struct Postgres {
    pub(crate) url: String,
    pub(crate) folder: TempDir,
    pub(crate) port: u16,
    as_nobody: bool,
}

impl Postgres {
    pub(crate) fn start() -> Self {
        let postgres = Self::empty();
        run(postgres
            .program("initdb")
            .args("-U belay -A scram-sha-256 --pwfile password -E UTF8 --no-sync".split(' ')));
        postgres.control("start");
        postgres
    }

    /// Copies `primary`, and then follows whatever listens on `port`.
    pub(crate) fn standby(primary: &Self, port: u16) -> Self {
        let standby = Self::empty();
        run(standby.program("pg_basebackup").args([
            "-D",
            "data",
            "-R",
            "-N",
            "-c",
            "fast",
            "-d",
            &primary.url,
        ]));
        let settings = standby.folder.path().join("data/postgresql.auto.conf");
        let text = fs::read_to_string(&settings).expect("it has written them");
        fs::write(settings, text.replace(&primary.port.to_string(), &port.to_string()))
            .expect("a file");
        standby.control("start");
        standby
    }

    fn empty() -> Self {
        let (folder, port) = (tempfile::tempdir().expect("a folder"), free_port());
        make_certificate(folder.path());
        fs::write(folder.path().join("password"), PASSWORD).expect("a file");
        // PostgreSQL will not run as root.
        let as_nobody = folder.path().metadata().expect("the folder").uid() == 0;
        for name in ["", "server.key"].into_iter().filter(|_| as_nobody) {
            chown(folder.path().join(name), Some(NOBODY), Some(NOBODY)).expect("root may");
        }
        let url = format!("postgres://belay:{PASSWORD}@localhost:{port}/postgres?sslmode=disable");
        Self { url, folder, port, as_nobody }
    }

    /// A restart is a crash, followed by recovery.
    pub(crate) fn control(&self, action: &str) {
        let options = format!(
            "-p {} -h 127.0.0.1 -k '' -c ssl=on -c ssl_cert_file=../server.crt -c ssl_key_file=../server.key",
            self.port
        );
        run(self.program("pg_ctl").args([
            action,
            "-w",
            "-m",
            "immediate",
            "-l",
            "log",
            "-o",
            &options,
        ]));
    }

    pub(crate) async fn client(&self) -> tokio_postgres::Client {
        let (client, connection) =
            tokio_postgres::connect(&self.url, tokio_postgres::NoTls).await.expect("it is up");
        tokio::spawn(connection);
        client
    }

    fn program(&self, name: &str) -> Command {
        // Debian keeps the server's programs off the path.
        let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
        let path =
            versions.map(|it| it.path().join("bin").join(name)).filter(|it| it.exists()).max();
        let mut command = Command::new(path.unwrap_or_else(|| PathBuf::from(name)));
        command
            .current_dir(self.folder.path())
            .env("PGDATA", self.folder.path().join("data"))
            .env("LC_ALL", "C");
        if self.as_nobody {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        _ = self.program("pg_ctl").args(["stop", "-m", "immediate"]).output();
    }
}
