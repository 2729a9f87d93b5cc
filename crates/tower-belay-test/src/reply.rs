use std::io;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};
use http_body::Frame;
use http_body_util::StreamBody;
use tokio::time::sleep;

/// What a [`Provider`](crate::Provider) does with one request.
///
/// ```
/// use std::time::Duration;
/// use tower_belay_test::Reply;
///
/// let throttled = Reply::status(429).header("retry-after", "2");
/// let dies_halfway = Reply::status(200).body("the first ha").then_hang_up();
/// let slow = Reply::chat("Oslo.").after(Duration::from_secs(1));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Reply {
    delay: Duration,
    /// `None` sends no response at all, and goes straight to `end`.
    status: Option<StatusCode>,
    headers: HeaderMap,
    parts: Vec<Part>,
    end: End,
    /// In a chat stream so far.
    pub(crate) tool_calls: usize,
}

#[derive(Clone, Debug)]
enum Part {
    Bytes(Bytes),
    Pause(Duration),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum End {
    Finish,
    HangUp,
    Hang,
}

impl Reply {
    /// A response with this status and, so far, no body.
    ///
    /// # Panics
    ///
    /// If `status` does not have three digits.
    pub fn status(status: u16) -> Self {
        let status = Some(StatusCode::from_u16(status).expect("a status has three digits"));
        Self { status, end: End::Finish, ..Self::hang() }
    }

    /// A response with a JSON body.
    pub fn json(status: u16, body: &serde_json::Value) -> Self {
        Self::status(status).header("content-type", "application/json").body(body.to_string())
    }

    /// Reads the request, and never answers.
    pub fn hang() -> Self {
        let (headers, parts) = (HeaderMap::new(), Vec::new());
        Self { delay: Duration::ZERO, status: None, headers, parts, end: End::Hang, tool_calls: 0 }
    }

    /// Reads the request, and closes the connection.
    pub fn hang_up() -> Self {
        Self::hang().then_hang_up()
    }

    /// Sets a header.
    ///
    /// # Panics
    ///
    /// If the name or the value is not allowed in HTTP.
    pub fn header(mut self, name: &str, value: &str) -> Self {
        let name = HeaderName::try_from(name).expect("a valid header name");
        self.headers.insert(name, HeaderValue::try_from(value).expect("a valid header value"));
        self
    }

    /// Adds a chunk to the body.
    pub fn body(mut self, chunk: impl Into<Bytes>) -> Self {
        self.parts.push(Part::Bytes(chunk.into()));
        self
    }

    /// Waits before the next chunk.
    pub fn pause(mut self, pause: Duration) -> Self {
        self.parts.push(Part::Pause(pause));
        self
    }

    /// Waits before the response begins.
    pub fn after(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    /// Closes the connection instead of finishing the body.
    pub fn then_hang_up(self) -> Self {
        Self { end: End::HangUp, ..self }
    }

    /// Goes silent instead of finishing the body.
    pub fn then_hang(self) -> Self {
        Self { end: End::Hang, ..self }
    }

    /// `guard` is held until the body has been sent or the client has left.
    pub(crate) async fn send(
        self,
        guard: impl Send + 'static,
    ) -> io::Result<Response<StreamBody<impl Stream<Item = io::Result<Frame<Bytes>>>>>> {
        if !self.delay.is_zero() {
            sleep(self.delay).await;
        }
        if self.status.is_none() {
            self.end.reach().await?;
        }
        let parts = stream::iter(self.parts).filter_map(async |part| match part {
            Part::Bytes(bytes) => Some(Ok(Frame::data(bytes))),
            Part::Pause(pause) => {
                sleep(pause).await;
                None
            }
        });
        let end = stream::once(async move {
            let _guard = guard;
            self.end.reach().await.err().map(Err)
        });
        let mut response =
            Response::new(StreamBody::new(parts.chain(end.filter_map(async |it| it))));
        *response.status_mut() = self.status.unwrap_or_default();
        *response.headers_mut() = self.headers;
        Ok(response)
    }
}

impl End {
    async fn reach(self) -> io::Result<()> {
        match self {
            Self::Finish => Ok(()),
            Self::Hang => std::future::pending().await,
            Self::HangUp => {
                // hyper writes out what it has buffered only when the body is pending.
                sleep(Duration::from_millis(5)).await;
                Err(io::ErrorKind::ConnectionReset.into())
            }
        }
    }
}
