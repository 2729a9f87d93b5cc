//! A proxy whose files can be changed, and which can be signalled and started again.

use tokio::process::ChildStdout;

use crate::*;

pub(crate) struct Server {
    pub(crate) child: Child,
    pub(crate) folder: tempfile::TempDir,
    command: Command,
    log: Lines<BufReader<ChildStderr>>,
    access_log: Lines<BufReader<ChildStdout>>,
    address: String,
}

fn listening(config: &str) -> String {
    format!("listen = '127.0.0.1:0'\n{config}")
}

impl Server {
    pub(crate) async fn start(config: &str, files: &[(&str, &str)]) -> Self {
        Self::start_with(config, &[], files).await
    }

    pub(crate) async fn start_with(
        config: &str,
        variables: &[(&str, &str)],
        files: &[(&str, &str)],
    ) -> Self {
        let (mut command, folder) = belay("serve", listening(config));
        command.envs(variables.iter().copied());
        files.iter().for_each(|(name, text)| {
            std::fs::write(folder.path().join(name), text).expect("a file")
        });
        Self::run(command, folder).await.unwrap_or_else(|(said, _)| panic!("{said}"))
    }

    async fn run(
        mut command: Command,
        folder: tempfile::TempDir,
    ) -> Result<Self, (String, tempfile::TempDir)> {
        let mut child =
            command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().expect("it starts");
        let mut log = BufReader::new(child.stderr.take().expect("piped")).lines();
        let access_log = BufReader::new(child.stdout.take().expect("piped")).lines();
        let mut said = String::new();
        while let Some(line) = log.next_line().await.expect("text") {
            if let Some((_, address)) = line.split_once("listening on http://") {
                return Ok(Self {
                    child,
                    folder,
                    command,
                    log,
                    access_log,
                    address: address.into(),
                });
            }
            said += &line;
        }
        Err((said, folder))
    }

    /// As after `kill -9`.
    pub(crate) async fn crash_and_restart(mut self) -> Result<Self, (String, tempfile::TempDir)> {
        _ = self.child.kill().await;
        Self::run(self.command, self.folder).await
    }

    /// Starts another with the same files, and gives back the process of this one.
    pub(crate) async fn start_beside(self) -> (Self, Child) {
        let new = Self::run(self.command, self.folder).await;
        (new.unwrap_or_else(|(said, _)| panic!("{said}")), self.child)
    }

    pub(crate) async fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.child.id().expect("it is running"));
        assert!(Command::new("sh").args(["-c", &kill]).status().await.expect("a shell").success());
    }

    pub(crate) fn write(&self, name: &str, text: &str) {
        std::fs::write(self.folder.path().join(name), text).expect("a file");
    }

    /// Gives the line that says how it went.
    pub(crate) async fn reload(&mut self, config: &str) -> String {
        self.write("belay.toml", &listening(config));
        self.signal("HUP").await;
        self.said("reloaded").await
    }

    pub(crate) async fn said(&mut self, words: &str) -> String {
        loop {
            let line = self.log.next_line().await.expect("text").expect("a line");
            if line.contains(words) {
                return line;
            }
        }
    }

    pub(crate) async fn logged(&mut self) -> Value {
        serde_json::from_str(&self.access_log.next_line().await.expect("text").expect("a line"))
            .expect("JSON")
    }

    pub(crate) fn request(&self, method: &str, path: &str) -> reqwest::RequestBuilder {
        static CLIENT: std::sync::LazyLock<reqwest::Client> = std::sync::LazyLock::new(|| {
            reqwest::Client::builder()
                .tls_certs_only([])
                .pool_max_idle_per_host(0)
                .build()
                .expect("a client")
        });
        CLIENT.request(method.parse().expect("a method"), format!("http://{}{path}", self.address))
    }

    pub(crate) fn chat(&self, route: &str, stream: bool) -> reqwest::RequestBuilder {
        let turns = json!([{ "role": "user", "content": "a private question" }]);
        self.request("POST", "/v1/chat/completions")
            .json(&json!({ "model": route, "stream": stream, "max_tokens": 10, "messages": turns }))
    }
}

pub(crate) async fn provider(replies: impl IntoIterator<Item = Reply>) -> Provider {
    Provider::new(replies).await.expect("a port")
}

/// An answer that took 30 tokens.
pub(crate) fn answer() -> Reply {
    let choices = json!([{ "message": { "content": "Oslo." }, "finish_reason": "stop" }]);
    Reply::json(
        200,
        &json!({ "choices": choices, "usage": { "prompt_tokens": 20, "completion_tokens": 10 } }),
    )
}
