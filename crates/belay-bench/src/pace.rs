//! tower-resilience's breaker reads the real clock, so its simulated runs have to follow that.

use std::time::{Duration, SystemTime};

/// Its runs are held to this many times real time, and its cooldown is shortened to match.
pub(crate) const SPEED: u32 = 500;

pub(crate) async fn keep_pace_with_the_real_clock() {
    let (real, simulated) = (SystemTime::now(), tokio::time::Instant::now());
    loop {
        tokio::time::sleep(Duration::from_millis(500)).await;
        std::thread::sleep(
            (simulated.elapsed() / SPEED).saturating_sub(real.elapsed().unwrap_or_default()),
        );
    }
}
