//! Makes every degradation visible: metrics, alerts, a log digest and a status page.
//!
//! A good fallback can hide a dead primary for a day. A [`Monitor`] listens to the layers' events,
//! and says what broke, since when, and who is answering instead.
//!
//! ```
//! use tower_belay::{Effect, FallbackLayer, Stack};
//! use tower_belay_monitor::Monitor;
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), tower::BoxError> {
//! let monitor = Monitor::builder().start()?;
//!
//! let events = monitor.events("search");
//! let stack = Stack::<String, String>::search(Effect::Repeatable).events(events.clone());
//! let fallback = FallbackLayer::<String, String>::new(Effect::Repeatable, "web").events(events);
//!
//! assert!(monitor.status().incidents.is_empty());
//! monitor.shutdown(std::time::Duration::from_secs(10)).await;
//! # Ok(()) }
//! ```
//!
//! | Feature | Adds |
//! |---|---|
//! | `webhook` | [`Webhook`]: generic JSON, Slack, Feishu and WeCom |
//! | `prometheus` | [`MonitorBuilder::prometheus`], a recorder of the monitor's own |
//! | `axum` | [`Monitor::router`] |

// Each module imports only from those above it in this list.
mod time;

mod digest;
mod health;
mod meters;
mod notice;
mod traffic;

mod incidents;
mod outbox;
#[cfg(feature = "webhook")]
mod webhook;

mod doubts;

mod board;

pub mod status;

mod monitor;

mod builder;
#[cfg(feature = "axum")]
mod routes;

pub use builder::MonitorBuilder;
pub use monitor::Monitor;
pub use notice::{Cause, Incident, Notice, NoticeKind, Receiver};
#[cfg(feature = "webhook")]
pub use webhook::Webhook;
