//! Runs a program as a tool, so that nothing of it outlives a timeout.

mod tree;

use std::io;
use std::process::{Output, Stdio};

use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::Command;

pub use self::tree::Tree;
use crate::failure::{Delivery, Failure, Kind};

const MOST_OUTPUT: u64 = 8 << 20;

/// Runs `command` with no input, and gives its status and the first 8 MiB of each of its outputs.
///
/// If the future is dropped, as at a timeout, all of the program's processes get SIGTERM, and SIGKILL a
/// second later. Those that it leaves behind end with it. On Windows, dropping ends only the first. A
/// program that cannot be started is a failure that was not sent. An exit status is an answer.
pub async fn output(command: &mut Command) -> Result<Output, Failure> {
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut tree = Tree::start(command).map_err(|error| {
        let kind = match error.kind() {
            io::ErrorKind::NotFound => Kind::NotFound,
            io::ErrorKind::OutOfMemory | io::ErrorKind::WouldBlock => Kind::Overloaded,
            _ => Kind::InvalidRequest,
        };
        let why = format!("{:?} could not be started", command.as_std().get_program());
        Failure::new(kind)
            .with_message(why)
            .with_source(error)
            .with_delivery(Delivery::NotSent)
            .only_this_request()
    })?;
    let (stdout, stderr) = (tree.child().stdout.take(), tree.child().stderr.take());
    // What it has left running would keep its outputs open.
    let status = async move { tree.child().wait().await };
    let (status, stdout, stderr) = tokio::try_join!(status, start_of(stdout), start_of(stderr))?;
    Ok(Output { status, stdout, stderr })
}

async fn start_of(pipe: Option<impl AsyncRead + Unpin>) -> io::Result<Vec<u8>> {
    let (mut pipe, mut start) = (pipe.expect("it has been asked for"), Vec::new());
    (&mut pipe).take(MOST_OUTPUT).read_to_end(&mut start).await?;
    tokio::io::copy(&mut pipe, &mut tokio::io::sink()).await?;
    Ok(start)
}
