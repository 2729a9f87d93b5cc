//! Runs `belay` for a long time, with every feature on, through faults and reloads. It then checks
//! that nothing has leaked, and that the spending is what the backends billed. Needs Linux.

mod backends;
mod checks;
#[path = "../../memory.rs"]
mod memory;
mod proxy;
mod stdio;
mod tls;
mod traffic;

use std::path::PathBuf;
use std::time::Duration;

use clap::Parser;
use tokio::time::{Instant, sleep_until};

use crate::backends::Backends;
use crate::memory::mebibytes;
use crate::proxy::Proxy;

const RELOAD_EVERY: Duration = Duration::from_secs(10);

#[derive(Parser)]
struct Args {
    /// How long to run for.
    #[arg(long, default_value_t = 30)]
    minutes: u32,
    /// The program to test. Default: the `belay` beside this one.
    #[arg(long, value_name = "FILE")]
    belay: Option<PathBuf>,
    /// Keeps the spending on this Redis, in place of a state file.
    #[arg(long, value_name = "URL")]
    redis: Option<String>,
    #[arg(long, hide = true)]
    as_mcp_server: bool,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    if args.as_mcp_server {
        return stdio::serve();
    }
    let program = args.belay.unwrap_or(std::env::current_exe()?.with_file_name("belay"));
    let backends = Backends::start().await?;
    let mut proxy = Proxy::start(&program, &backends, args.redis).await?;
    let mut mcp = stdio::Client::start(&program)?;

    let (began, (serving, wrapping)) = (Instant::now(), (proxy.id(), mcp.id()));
    let end = began + Duration::from_mins(args.minutes.into());
    let operate = async {
        let mut memory = [Vec::new(), Vec::new()];
        for reload in (1..).take_while(|it| began + RELOAD_EVERY * *it <= end) {
            sleep_until(began + RELOAD_EVERY * reload).await;
            proxy.reload(reload)?;
            for (samples, process) in memory.iter_mut().zip([serving, wrapping]) {
                samples.push(mebibytes(process, "VmRSS")?);
            }
        }
        anyhow::Ok(memory)
    };
    let (memory, statuses, calls) =
        tokio::try_join!(operate, traffic::send_until(&proxy.url, end), mcp.call_until(end))?;
    println!("Requests by status: {statuses:?}\nCalls through `belay mcp`: {calls}");

    let verdicts = [
        checks::flat("`belay serve`", &memory[0]),
        checks::flat("`belay mcp`", &memory[1]),
        checks::every_permit_is_free(&proxy, &backends).await?,
        mcp.leaves_no_process().await?,
        checks::spending_is_as_billed(&mut proxy, &backends).await?,
    ];
    anyhow::ensure!(verdicts == [true; 5], "a check has failed: {verdicts:?}");
    Ok(())
}
