//! A response as a stream of events. Its work goes on as the body is read, so a client that leaves ends it.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use http::request::Parts;
use http::{HeaderValue, Method};

use crate::mcp::calls::{Memory, Ongoing};
use crate::mcp::exchange::Frame;
use crate::mcp::layer::Mcp;
use crate::mcp::message::RpcMessage;
use crate::mcp::session::Session;
use crate::wire::{Body, lock};

/// How late a client may be in resuming a stream.
const TIME_TO_RESUME: Duration = Duration::from_mins(1);

impl Mcp {
    pub(super) fn stream(
        &self,
        session: &Session,
        first: Frame,
        ongoing: Ongoing,
    ) -> http::Response<Body> {
        let (memory, session) = (self.0.memory.clone(), session.number);
        let frames = stream::unfold((Some(first), Some(ongoing)), move |(first, mut ongoing)| {
            let memory = memory.clone();
            async move {
                let mut frame = match first {
                    Some(frame) => frame,
                    None => next(&mut ongoing).await?,
                };
                if let Some((event, wait)) = frame.pause.take() {
                    put_aside(memory, (session, event), ongoing?, wait);
                    return None;
                }
                Some((frame, (None, ongoing)))
            }
        });
        let events = frames.map(|it| Ok(http_body::Frame::data(as_event(it))));
        let mut response = http::Response::new(Body::from_frames(events));
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/event-stream"));
        headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-cache"));
        headers.insert("x-accel-buffering", HeaderValue::from_static("no"));
        response
    }

    /// The call whose stream this request resumes, if it has been put aside for that.
    pub(super) fn resume(&self, session: &Session, head: &Parts) -> Option<Ongoing> {
        let event = head.headers.get("last-event-id").filter(|_| head.method == Method::GET)?;
        Some(lock(&self.0.memory.paused).remove(&(session.number, event.clone()))?.0)
    }
}

async fn next(ongoing: &mut Option<Ongoing>) -> Option<Frame> {
    let Ongoing { frames, work } = ongoing.as_mut()?;
    let response = tokio::select! {
        biased;
        Some(frame) = frames.recv() => return Some(frame),
        response = &mut *work => response,
    };
    if let Ok(frame) = frames.try_recv() {
        *work = std::future::ready(response).boxed();
        return Some(frame);
    }
    *ongoing = None;
    // An error that belongs to no request would mean nothing inside a stream.
    let is_of_a_request = |it: &RpcMessage| it.id().is_some() || !it.is_error();
    Some(response.frame).filter(|it| it.message.as_ref().is_some_and(is_of_a_request))
}

fn put_aside(memory: Arc<Memory>, key: (u64, HeaderValue), ongoing: Ongoing, wait: Duration) {
    let resumed = tokio_util::sync::CancellationToken::new();
    let replaced =
        lock(&memory.paused).insert(key.clone(), (ongoing, resumed.clone().drop_guard()));
    drop(replaced);
    tokio::spawn(async move {
        if tokio::time::timeout(wait.saturating_add(TIME_TO_RESUME), resumed.cancelled())
            .await
            .is_err()
        {
            let abandoned = lock(&memory.paused).remove(&key);
            drop(abandoned);
        }
    });
}

pub(super) fn as_event(Frame { message, event, .. }: Frame) -> Bytes {
    event.filter(|it| !it.is_empty()).unwrap_or_else(|| {
        let Some(message) = message else { return Bytes::new() };
        let mut event = b"event: message\ndata: ".to_vec();
        message.write_line(&mut event);
        event.push(b'\n');
        event.into()
    })
}
