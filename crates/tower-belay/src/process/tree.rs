//! A child process that takes all its descendants with it.

use std::io;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};
use tokio::time::timeout;

/// For a child to end by itself, once after its input has closed and once after SIGTERM.
const GRACE: Duration = Duration::from_millis(700);

/// A child process that takes all its descendants with it when it is dropped, or this process dies.
#[derive(Debug)]
pub struct Tree {
    child: Child,
    keeper: Option<Child>,
}

impl Tree {
    /// Starts `command` in a process group of its own.
    pub fn start(command: &mut Command) -> io::Result<Self> {
        let keeper = keep(command);
        Ok(Self { child: command.kill_on_drop(keeper.is_none()).spawn()?, keeper })
    }

    /// The first process, with its pipes.
    pub fn child(&mut self) -> &mut Child {
        &mut self.child
    }

    /// Ends every process, and waits for that. If `is_orderly`, the child first has a moment to end by
    /// itself, and its status is given if it does.
    pub async fn end(mut self, is_orderly: bool) -> Option<ExitStatus> {
        let grace = if is_orderly { GRACE } else { GRACE / 10 };
        let status = timeout(grace, self.child.wait()).await.ok().and_then(Result::ok);
        if let Some(mut keeper) = self.keeper.take()
            && let Some(mut orders) = keeper.stdin.take()
        {
            _ = orders.write_all(b"terminate\n").await;
            _ = timeout(GRACE, self.child.wait()).await;
            _ = orders.write_all(b"kill\n").await;
            _ = timeout(GRACE, keeper.wait()).await;
        }
        #[cfg(windows)]
        if let Some(id) = self.child.id() {
            _ = Command::new("taskkill").args(["/T", "/F", "/PID", &id.to_string()]).output().await;
        }
        _ = timeout(GRACE, self.child.kill()).await;
        status
    }
}

/// Starts a shell that leads the child's process group, and signals the group at each line of its input.
///
/// The end of its input does as well, so the tree ends even if this process is killed. On Linux, a
/// descendant that has left the group is known by the variable that it has inherited.
#[cfg(unix)]
fn keep(command: &mut Command) -> Option<Child> {
    const SCRIPT: &str = r#"trap '' HUP INT TERM
strays() { grep -slzx "BELAY_TREE=$$" /proc/[0-9]*/environ | cut -d/ -f3; }
read -r _; kill -s TERM 0 $(strays)
read -r _ || sleep 1; kill -s KILL $(strays) 0"#;

    let mut keeper = Command::new("/bin/sh");
    keeper.args(["-c", SCRIPT]).env_clear().process_group(0);
    keeper.envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    let keeper = keeper.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
    let group = keeper.as_ref().ok().and_then(|it| i32::try_from(it.id()?).ok()).unwrap_or(0);
    command.process_group(group).env("BELAY_TREE", group.to_string());
    keeper.ok()
}

#[cfg(not(unix))]
fn keep(_: &mut Command) -> Option<Child> {
    None
}
