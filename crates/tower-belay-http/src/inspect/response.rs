//! Chooses how to read a response: as an error, a stream, a whole body, or not at all.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::{StreamExt, stream};
use http::header::CONTENT_LENGTH;
use http::response::Parts;
use http::{Response, StatusCode};
use http_body::Body as _;
use http_body_util::BodyExt;
use tokio::time::timeout;
use tower_belay::timeout::exempt;
use tower_belay::{Failure, Kind};

use super::decode::decode;
use super::feed::{Feed, Held, Opaque, Reader, Stage, too_large};
use super::{Exchange, Hold};
use crate::dialect::Scope;
use crate::events::{EventReader, Format};
use crate::{Body, Reply, Report, media, transport};

/// The status has said what matters; a body that stalls must not turn it into a timeout.
const ERROR_BODY_PATIENCE: Duration = Duration::from_secs(2);

impl Exchange {
    pub(super) async fn read(
        &self,
        response: Response<Body>,
        attempts: u32,
    ) -> Result<Response<Body>, Failure> {
        let (mut head, body) = response.into_parts();
        let (body, mut report) = self.read_body(&mut head, body).await?;
        self.settings.denials.clear();
        report.attempts = attempts;
        head.extensions.insert(report);
        Ok(Response::from_parts(head, body))
    }

    async fn read_body(&self, head: &mut Parts, body: Body) -> Result<(Body, Report), Failure> {
        let settings = &self.settings;
        #[cfg(feature = "tonic")]
        // Any caller can label a request to a plain handler as gRPC.
        if self.is_grpc
            && head.status == StatusCode::OK
            && (!settings.own_handlers || media::is_grpc(&head.headers))
        {
            let Some(reader) = crate::grpc::MessageReader::start(head, &self.secrets)? else {
                return Ok((body, Report::default()));
            };
            return match self.is_duplex {
                true => Ok((self.feed(body, reader).go_live(Held::default()), Report::default())),
                false => self.read_stream(body, reader).await,
            };
        }
        let failed = match settings.own_handlers {
            true => head.status.is_server_error() || head.extensions.get::<Failure>().is_some(),
            false => settings.dialect.is_error(head.status),
        };
        if failed {
            return Err(self.read_error(head, body).await);
        }
        if !self.expects_body || head.status == StatusCode::SWITCHING_PROTOCOLS {
            return Ok((body, Report::default()));
        }

        let format = Format::of(&head.headers);
        let labelled_otherwise = !media::should_be_json(&head.headers);
        if !settings.dialect.reads_successes() || (format.is_none() && labelled_otherwise) {
            return self.read_opaque(head, body).await;
        }
        let body = match decode(&mut head.headers, body) {
            Ok(plain) => plain,
            Err(unreadable) => return self.read_opaque(head, unreadable).await,
        };
        let Some(format) = format else { return self.read_json(head, body).await };
        // Whatever follows the last event is dropped.
        head.headers.remove(CONTENT_LENGTH);
        let (dialect, secrets) = (settings.dialect.clone(), self.secrets.clone());
        self.read_stream(body, EventReader::new(dialect, format, settings.max_event, secrets)).await
    }

    async fn read_error(&self, head: &mut Parts, body: Body) -> Failure {
        let limit = self.settings.max_error_body;
        let (Ok(mut body) | Err(mut body)) = decode(&mut head.headers, body);
        let mut kept = BytesMut::new();
        let read = async {
            while kept.len() < limit
                && let Some(Ok(frame)) = body.frame().await
            {
                let data = frame.into_data().unwrap_or_default();
                kept.extend_from_slice(&data[..data.len().min(limit - kept.len())]);
            }
        };
        _ = timeout(ERROR_BODY_PATIENCE, read).await;

        let failure = head.extensions.remove().map(transport::of_handler).unwrap_or_else(|| {
            let (failure, scope) =
                self.settings.dialect.judge_error(head.status, &head.headers, &kept, &self.secrets);
            let is_only_this_request = match (scope, &self.request) {
                (Scope::Request, _) => true,
                (Scope::Unclear, Some(request)) => {
                    !self.settings.denials.are_widespread_with(request)
                }
                (Scope::Unclear, None) => true,
                // A body that is not held goes up with the model that the caller named.
                (Scope::Backend, None) => {
                    matches!(failure.kind(), Kind::NotFound | Kind::Auth) && head.status != 401
                }
                (Scope::Backend, Some(_)) => false,
            };
            if is_only_this_request { failure.only_this_request() } else { failure }
        });
        failure.with_source(self.reply(head, kept.freeze()))
    }

    async fn read_json(&self, head: &Parts, body: Body) -> Result<(Body, Report), Failure> {
        let settings = &self.settings;
        // The first bytes of a padded answer can come long before the rest.
        let mut feed = Feed::new(body, Opaque::default(), settings.rejected, Duration::MAX);
        let mut held = Held::default();
        self.hold(&mut feed, &mut held, Stage::Ended).await?;

        let mut bytes = BytesMut::with_capacity(held.bytes);
        bytes.extend(held.frames.into_iter().filter_map(|frame| frame.into_data().ok()));
        let bytes = bytes.freeze();
        let report = settings.dialect.judge_body(head.status, &head.headers, &bytes, &self.secrets);
        match report.and_then(|report| report.rejecting(settings.rejected)) {
            Ok(report) => Ok((bytes.into(), report)),
            Err(failure) if std::error::Error::source(&failure).is_some() => Err(failure),
            Err(failure) => {
                let kept =
                    Bytes::copy_from_slice(&bytes[..bytes.len().min(settings.max_error_body)]);
                Err(failure.with_source(self.reply(head, kept)))
            }
        }
    }

    async fn read_stream(
        &self,
        body: Body,
        reader: impl Reader,
    ) -> Result<(Body, Report), Failure> {
        let (mut feed, mut held) = (self.feed(body, reader), Held::default());
        self.until_first_token(self.hold(&mut feed, &mut held, Stage::Committed)).await?;
        if self.settings.hold == Hold::Live && !feed.is_over() {
            return Ok((feed.go_live(held), Report::default()));
        }
        // From here on the idle timeout keeps time, as it does for a live stream.
        exempt(self.hold(&mut feed, &mut held, Stage::Ended)).await?;
        Ok((Body::from_frames(stream::iter(held.frames).map(Ok)), feed.report()?))
    }

    async fn read_opaque(&self, head: &Parts, body: Body) -> Result<(Body, Report), Failure> {
        let (settings, length) = (&self.settings, body.size_hint().exact());
        if body.is_end_stream() {
            return Ok((body, Report::default()));
        }
        let (mut feed, mut held) = (self.feed(body, Opaque::default()), Held::default());
        if settings.hold == Hold::Whole {
            self.hold(&mut feed, &mut held, Stage::Ended).await?;
        } else if media::is_json(&head.headers) && !settings.own_handlers {
            // Nothing here needs reading, so JSON that is too large to hold is simply passed on.
            feed.hold(&mut held, Stage::Ended, settings.max_held).await?;
        }
        let body = match feed.is_over() {
            true => Body::from_frames(stream::iter(held.frames).map(Ok)),
            false => feed.go_live(held),
        };
        Ok((body.with_length(length), Report::default()))
    }

    async fn hold(&self, feed: &mut Feed, held: &mut Held, stage: Stage) -> Result<(), Failure> {
        let limit = self.settings.max_held;
        let fits = feed.hold(held, stage, limit).await?;
        fits.then_some(()).ok_or_else(|| too_large("the response", limit, "max_held"))
    }

    fn feed(&self, body: Body, reader: impl Reader) -> Feed {
        Feed::new(body, reader, self.settings.rejected, self.settings.idle_timeout)
    }

    fn reply(&self, head: &Parts, body: Bytes) -> Reply {
        Reply::new(head.status, head.headers.clone(), body, &self.secrets)
    }
}
