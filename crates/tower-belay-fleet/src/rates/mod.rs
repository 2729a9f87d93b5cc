//! Keeps this node to its share of a backend's configured rates.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use redis::Script;
use tokio_util::sync::CancellationToken;
use tower_belay::admission::AdmissionHandle;

use crate::node::Node;

static SHARE: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("share.lua")));

const EVERY: Duration = Duration::from_millis(250);
/// A node asks for more than it has used, so that its traffic has room to grow.
const HEADROOM: f64 = 1.5;
/// Of an even share, what an idle node keeps.
const KEPT_WHEN_IDLE: f64 = 0.1;

pub(crate) async fn share(node: Arc<Node>, limits: AdmissionHandle, until: CancellationToken) {
    let (key, id) =
        (node.link.key("rate", limits.name()), format!("{:016x}", rand::random::<u64>()));
    let exchange = async {
        let (mut nodes, mut demand) = (1.0, 0.0);
        loop {
            // A quarter of a second says little about a slow rate, so demand fades slowly.
            demand = limits.take_demand().max(demand * 0.75);
            let wanted = (demand * HEADROOM).max(KEPT_WHEN_IDLE / nodes).min(1.0);
            match node.link.run::<(u32, u32)>(SHARE.key(&key).arg(&id).arg(wanted)).await {
                Ok((millionths, count)) => {
                    nodes = f64::from(count);
                    limits.set_share(f64::from(millionths) / 1e6);
                }
                Err(_) => limits.set_share(1.0 / nodes),
            }
            tokio::time::sleep(EVERY).await;
        }
    };
    until.run_until_cancelled(exchange).await;
    _ = node.link.exchange::<(u32, u32)>(SHARE.key(&key).arg(&id)).await;
}
