//! The connection to an MCP server, and how it is made again.

use futures_util::future::BoxFuture;
use rmcp::{Peer, RoleClient};
use tokio::sync::Mutex;
use tower::BoxError;
use tower_belay::{Delivery, Failure, Kind};

/// A peer, and the running service that keeps it alive if that is ours to hold.
pub(super) type Link = (Peer<RoleClient>, Option<Box<dyn Send>>);
pub(super) type Reconnect =
    Box<dyn Fn() -> BoxFuture<'static, Result<Link, BoxError>> + Send + Sync>;

pub(super) struct Connection {
    link: Mutex<Link>,
    pub(super) reconnect: Option<Reconnect>,
}

impl Connection {
    pub(super) fn new(peer: Peer<RoleClient>) -> Self {
        Self { link: Mutex::new((peer, None)), reconnect: None }
    }

    pub(super) async fn peer_if_open(&self) -> Option<Peer<RoleClient>> {
        Some(self.link.lock().await.0.clone()).filter(|it| !it.is_transport_closed())
    }

    /// A peer that is open. Calls that find it closed together share one reconnection.
    pub(super) async fn peer(&self) -> Result<Peer<RoleClient>, Failure> {
        let mut link = self.link.lock().await;
        if link.0.is_transport_closed() {
            let gone = Failure::new(Kind::Unreachable).with_delivery(Delivery::NotSent);
            let Some(reconnect) = &self.reconnect else {
                return Err(gone.with_message("the MCP server has gone"));
            };
            let unmade = gone.with_message("the MCP server has gone, and reconnecting failed");
            *link = reconnect().await.map_err(|error| unmade.with_source(error))?;
        }
        Ok(link.0.clone())
    }
}
