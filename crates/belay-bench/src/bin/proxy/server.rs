//! The two proxies, each as a process.

use std::fs;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, ensure};

/// The tokens in the variables of the same names.
pub(crate) const FLOOD: &str = "flood-0123456789abcdef";
pub(crate) const QUIET: &str = "quiet-0123456789abcdef";

pub(crate) struct Server {
    process: Child,
    pub(crate) address: SocketAddr,
}

impl Server {
    pub(crate) fn nginx(backend: SocketAddr, folder: &Path) -> anyhow::Result<Self> {
        Self::start(Command::new("nginx").arg("-c"), folder, |address| {
            format!(
                "daemon off; master_process off; pid {}/pid; error_log stderr; events {{}}
                 http {{ access_log off; keepalive_requests 1000000;
                   upstream model {{ server {backend}; keepalive 16; keepalive_requests 1000000; }}
                   server {{ listen {address}; location / {{
                     proxy_pass http://model; proxy_http_version 1.1; proxy_set_header Connection '';
                     proxy_buffering off; proxy_buffer_size 64k; proxy_buffers 8 64k;
                     client_body_buffer_size 8m; client_max_body_size 0; }} }} }}",
                folder.display()
            )
        })
        .context("nginx must be on the path")
    }

    pub(crate) fn belay(
        program: &Path,
        backend: SocketAddr,
        folder: &Path,
        settings: &str,
    ) -> anyhow::Result<Self> {
        let mut command = Command::new(program);
        command
            .args(["serve", "--config"])
            .env("KEY", "sk-0123456789abcdefghijklmnopqrstuvwxyz")
            .envs([("FLOOD", FLOOD), ("QUIET", QUIET)])
            .stdout(fs::File::create(folder.join("access.log"))?)
            .stderr(Stdio::null());
        Self::start(&mut command, folder, |address| {
            let backend = format!("{{ url = 'http://{backend}/v1', dialect = 'openai', model = 'big', api_key_env = 'KEY', pass_headers = ['x-reply'] }}");
            format!("listen = '{address}'\n{settings}\nbackends.main = {backend}\nbackends.spare = {backend}\nroutes.smart.backends = ['main', 'spare']\nroutes.whole = {{ backends = ['main'], stream = 'whole' }}\nroutes.rescued = {{ backends = ['main', 'spare'], repair = true, unstick = true }}\nbudget.max_tokens = 1000000000000")
        })
        .context("build it first: cargo build --release --bin belay -p tower-belay-proxy")
    }

    fn start(
        command: &mut Command,
        folder: &Path,
        config: impl Fn(SocketAddr) -> String,
    ) -> anyhow::Result<Self> {
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
        let file = folder.join(address.port().to_string());
        fs::write(&file, config(address))?;
        let mut server = Self { process: command.arg(file).spawn()?, address };
        while TcpStream::connect(address).is_err() {
            ensure!(server.process.try_wait()?.is_none(), "it stopped");
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok(server)
    }

    pub(crate) fn mebibytes(&self, field: &str) -> anyhow::Result<f64> {
        crate::memory::mebibytes(self.process.id(), field)
    }

    /// The processor time of all its threads so far, in the kernel and out of it.
    pub(crate) fn cpu_micros(&self) -> anyhow::Result<f64> {
        let mut nanos = 0.0;
        for thread in fs::read_dir(format!("/proc/{}/task", self.process.id()))? {
            let times = fs::read_to_string(thread?.path().join("schedstat"))?;
            nanos += times.split(' ').next().context("no time")?.parse::<f64>()?;
        }
        Ok(nanos / 1e3)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}
