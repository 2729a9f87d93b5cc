//! One attempt at a call, through its rounds and its task.

use std::sync::Arc;
use std::time::Duration;

use rmcp::model::{
    CallToolRequest, CallToolRequestParams, CallToolResult, CancelTaskParams,
    CancelledNotificationParam, ClientRequest, GetTaskParams, InputRequests, ServerResult, Task,
    TaskPayload,
};
use rmcp::service::PeerRequestOptions;
use rmcp::{Peer, RoleClient, ServiceError};
use tokio::time::{sleep, timeout};
use tower_belay::{Delivery, Failure, Kind};

use super::connection::Connection;
use super::ending::{classify, for_the_user, unfinished};

const MOST_ROUNDS: u32 = 20;
const SHORTEST_WAIT: Duration = Duration::from_millis(50);
const MOST_FAILED_POLLS: u32 = 5;

#[derive(Clone, Copy)]
pub(super) struct Limits {
    /// The longest wait for an answer or for progress.
    pub(super) silence: Duration,
    pub(super) whole: Duration,
}

pub(super) async fn send(
    connection: Arc<Connection>,
    mut call: CallToolRequestParams,
    limits: Limits,
) -> Result<CallToolResult, Failure> {
    let unreached = |_| Failure::new(Kind::Timeout).with_delivery(Delivery::NotSent);
    let peer = timeout(limits.silence, connection.peer()).await.map_err(unreached)??;
    for round in 0..MOST_ROUNDS {
        let result = match ask(&peer, call.clone(), limits).await {
            Ok(result) => result,
            Err(error) if let Some(result) = for_the_user(&error) => return Ok(result),
            Err(error) if round == 0 => return Err(classify(&error)),
            Err(error) => return Err(classify(&error).with_delivery(Delivery::PossiblyExecuted)),
        };
        match result {
            ServerResult::CallToolResult(result) => return Ok(result),
            ServerResult::EmptyResult(_) | ServerResult::TaskAckResult(_) => {
                return Ok(CallToolResult::default());
            }
            ServerResult::CreateTaskResult(created) => {
                return poll(peer, created.task, limits).await;
            }
            ServerResult::InputRequiredResult(needed) => {
                if let Some(asked) = needed.input_requests.filter(|it| !it.is_empty()) {
                    return Ok(needs(&asked));
                }
                // The server only wants to be called again.
                call.request_state = needed.request_state;
                sleep(SHORTEST_WAIT * round).await;
            }
            _ => return Err(classify(&ServiceError::UnexpectedResponse)),
        }
    }
    Err(Failure::new(Kind::Unknown).with_message("the server kept asking to be called again"))
}

async fn ask(
    peer: &Peer<RoleClient>,
    call: CallToolRequestParams,
    limits: Limits,
) -> Result<ServerResult, ServiceError> {
    let mut options = PeerRequestOptions::with_timeout(limits.silence);
    options.reset_timeout_on_progress = true;
    let request = ClientRequest::CallToolRequest(CallToolRequest::new(call));
    let handle = peer.send_request_with_option(request, options).await?;
    let (peer, id) = (peer.clone(), handle.id.clone());
    let cancel =
        async move { peer.notify_cancelled(CancelledNotificationParam::new(Some(id), None)).await };
    // rmcp cancels the call itself when it times out.
    Unless::finished(handle.await_response(), cancel).await
}

async fn poll(
    peer: Peer<RoleClient>,
    mut task: Task,
    limits: Limits,
) -> Result<CallToolResult, Failure> {
    let (canceller, id) = (peer.clone(), task.task_id.clone());
    let cancel = async move { canceller.cancel_task(CancelTaskParams::new(id)).await };
    let polling = async {
        let mut failures = 0;
        loop {
            sleep(Duration::from_millis(task.poll_interval_ms.unwrap_or(1_000)).max(SHORTEST_WAIT))
                .await;
            let status =
                timeout(limits.silence, peer.get_task(GetTaskParams::new(&*task.task_id))).await;
            let status = match status
                .map_err(|_| Kind::Timeout.into())
                .and_then(|it| it.map_err(|it| classify(&it)))
            {
                Ok(status) => status.task,
                Err(failure) if failures == MOST_FAILED_POLLS => return Err(failure),
                Err(_) => {
                    failures += 1;
                    continue;
                }
            };
            (task, failures) = (status.task, 0);
            let ended = |kind, why: &str| {
                Failure::new(kind).with_message(why.to_owned()).only_this_request()
            };
            return match status.payload {
                TaskPayload::Working => continue,
                TaskPayload::Completed { result } => serde_json::from_value(result.into())
                    .map_err(|_| ended(Kind::Malformed, "the task's result cannot be read")),
                TaskPayload::Failed { error } => {
                    let why = error.get("message").and_then(|it| it.as_str());
                    Err(ended(Kind::ServerError, why.unwrap_or("the task failed")))
                }
                TaskPayload::InputRequired { .. } => {
                    _ = timeout(
                        limits.silence,
                        peer.cancel_task(CancelTaskParams::new(task.task_id)),
                    )
                    .await;
                    Err(ended(Kind::Unknown, "the task needed input that cannot be given here"))
                }
                _ => Err(ended(Kind::Unknown, "the task was cancelled")),
            };
        }
    };
    Unless::finished(polling, cancel)
        .await
        .map_err(|it| it.with_delivery(Delivery::PossiblyExecuted))
}

fn needs(asked: &InputRequests) -> CallToolResult {
    let asked = serde_json::to_string(asked).unwrap_or_default();
    unfinished(format!("The tool has not finished, because it needs more input: {asked}"))
}

/// Tells the server if its caller leaves.
struct Unless<F: Future<Output: Send> + Send + 'static>(Option<F>);

impl<F: Future<Output: Send> + Send + 'static> Unless<F> {
    async fn finished<T>(work: impl Future<Output = T>, cancel: F) -> T {
        let mut guard = Self(Some(cancel));
        let output = work.await;
        guard.0 = None;
        output
    }
}

impl<F: Future<Output: Send> + Send + 'static> Drop for Unless<F> {
    fn drop(&mut self) {
        if let Some((cancel, runtime)) =
            self.0.take().zip(tokio::runtime::Handle::try_current().ok())
        {
            runtime.spawn(timeout(Duration::from_secs(30), cancel));
        }
    }
}
