//! Chooses how to read a response: as an error, a stream, a whole body, or not at all.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use http::header::CONTENT_LENGTH;
use http::response::Parts;
use http::{Response, StatusCode};
use http_body::Body as _;
use http_body_util::BodyExt;
use tokio::time::timeout;
use tower_belay::timeout::exempt;
use tower_belay::{Delivery, Failure, Kind};

use super::events::EventReader;
use super::feed::{Feed, Held, Role};
use super::patience::Patience;
use super::reader::{Opaque, Reader, too_large};
use super::{Exchange, Hold};
use crate::dialect::{Found, Reply, Scope, may_follow_an_effect};
use crate::model::{Asked, Report, Skim, Stage, Tally};
use crate::wire::decode::decode;
use crate::wire::framing::Format;
use crate::wire::{Body, Buffer, Sends, errors, media};

/// The status has said what matters; a body that stalls must not turn it into a timeout.
const ERROR_BODY_PATIENCE: Duration = Duration::from_secs(2);

impl Exchange {
    pub(super) async fn read(
        &self,
        response: Response<Body>,
        sends: &Sends,
    ) -> Result<Response<Body>, Failure> {
        let (mut head, body) = response.into_parts();
        let (body, report) = self.read_body(&mut head, body).await?;
        let mut report = report.under(self.asked.output_limit);
        self.settings.denials.clear();
        report.attempts = sends.so_far();
        head.extensions.insert(report);
        Ok(Response::from_parts(head, body))
    }

    async fn read_body(&self, head: &mut Parts, body: Body) -> Result<(Body, Report), Failure> {
        let settings = &*self.settings;
        #[cfg(feature = "tonic")]
        // Any caller can label a request to a plain handler as gRPC.
        if self.is_grpc
            && head.status == StatusCode::OK
            && (!settings.own_handlers || media::is_grpc(&head.headers))
        {
            let Some(reader) =
                super::messages::MessageReader::start(head, &self.asked.sent.secrets)?
            else {
                return Ok((body, Report::default()));
            };
            return match self.held_request {
                None => Ok((self.feed(body, reader).go_live(), Report::default())),
                Some(_) => self.read_stream(self.feed(body, reader)).await,
            };
        }
        let failed = match settings.own_handlers {
            true => head.status.is_server_error() || head.extensions.get::<Failure>().is_some(),
            false => settings.dialect.is_error(head.status),
        };
        if failed {
            return Err(Box::pin(self.read_error(head, body)).await);
        }
        if !self.expects_body || head.status == StatusCode::SWITCHING_PROTOCOLS {
            return Ok((body, Report::default()));
        }

        let format = Format::of(&head.headers);
        let follows_stream = self.follows.is_some() && self.asked.is_background && format.is_some();
        if self.is_free && !follows_stream {
            let (Ok(body) | Err(body)) = decode(&mut head.headers, body);
            return self.read_opaque(head, body).await;
        }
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
        let mut reader = EventReader::new(format, self.stream_tally(), self.buffer_limit.clone());
        (reader.largest_event, reader.hides_usage) =
            ((settings.max_event, settings.limit_names[1]), self.hides_usage);
        reader.expects_content = settings.dialect.is_model();
        let mut feed = self.feed(body, reader);
        let role = self.starts_background.then_some(Role::Starts);
        let role = role.or(follows_stream.then_some(Role::Follows));
        feed.background = role.map(|it| (settings.background.clone(), it));
        if follows_stream {
            return Ok((feed.go_live(), Report::default()));
        }
        self.read_stream(feed).await
    }

    /// A stream can last for minutes, which is too long to keep its prompt for.
    fn stream_tally(&self) -> Tally {
        let mut asked: Asked = self.asked.clone();
        asked.sent.prompt = asked.sent.prompt.as_ref().map(ends_of);
        Tally::new(self.settings.dialect.clone(), asked)
    }

    async fn read_error(&self, head: &mut Parts, body: Body) -> Failure {
        let limit = self.settings.max_error_body;
        let (Ok(mut body) | Err(mut body)) = decode(&mut head.headers, body);
        let mut kept = BytesMut::new();
        let read = async {
            while let Some(frame) = body.frame().await {
                let data = frame.ok()?.into_data().unwrap_or_default();
                let room = limit - kept.len();
                kept.extend_from_slice(&data[..data.len().min(room)]);
                (data.len() <= room).then_some(())?;
            }
            Some(())
        };
        let is_whole = timeout(ERROR_BODY_PATIENCE, read).await == Ok(Some(()));

        let own = head.extensions.remove().map(errors::of_handler);
        let failure = own.unwrap_or_else(|| self.judge_error(head, &kept));
        let mut reply = self.reply(head, kept.freeze());
        reply.is_cut = !is_whole;
        failure.with_source(reply)
    }

    fn judge_error(&self, head: &Parts, body: &[u8]) -> Failure {
        let (dialect, found) = (&self.settings.dialect, Found::UnderStatus(head.status));
        let (failure, scope) = dialect.judge_error(found, &head.headers, body, &self.asked.sent);
        let may_be_the_model =
            matches!(failure.kind(), Kind::NotFound | Kind::Auth) && head.status != 401;
        let scope = match (scope, &self.held_request) {
            _ if self.is_optional && failure.kind() == Kind::NotFound => Scope::Request,
            // What it names may have been deleted, or be another account's.
            (Scope::Unclear, _) if self.names_stored_id => Scope::Request,
            (Scope::Unclear, Some(request))
                if self.settings.denials.are_widespread_with(request) =>
            {
                Scope::Backend
            }
            // A body that is not held goes up with the model that the caller named.
            (Scope::Backend, None) if may_be_the_model && dialect.is_model() => Scope::Request,
            _ => scope,
        };
        scope.mark(self.doubting(head.status, failure))
    }

    /// For a request with an effect, an error's words cannot make a refusal of what its status leaves open.
    fn doubting(&self, status: StatusCode, failure: Failure) -> Failure {
        let may_have_acted = match status.as_u16() {
            // Its count of tokens has shown whether it did any work.
            200..300 => failure.usage().is_none(),
            status if may_follow_an_effect(status) => true,
            500.. => false,
            // A hosted tool's own output can overflow the context, and a 424 is its failure.
            status => {
                self.has_hosted_tools && (status == 424 || failure.kind() == Kind::ContextOverflow)
            }
        };
        match may_have_acted && (self.asked.has_effect || self.asked.stores) {
            true => failure.with_delivery(Delivery::PossiblyExecuted),
            false => failure,
        }
    }

    async fn read_json(&self, head: &Parts, body: Body) -> Result<(Body, Report), Failure> {
        let (settings, length) = (&*self.settings, body.size_hint().exact());
        let mut feed = self.feed(body, Opaque::default());
        // The first bytes of a padded answer can come long before the rest.
        feed.patience.set_idle_timeout(Duration::MAX);
        if !self.hold_to_end(&mut feed, length).await? {
            feed.patience.set_idle_timeout(settings.idle_timeout);
            if settings.dialect.is_model() {
                feed.skim(Skim::new(self.stream_tally()));
            }
            return Ok((feed.go_live().with_length(length), Report::default()));
        }
        let (bytes, tally) =
            (feed.held.take(), Tally::new(settings.dialect.clone(), self.asked.clone()));
        let report = tally.read_body(head.status, &head.headers, &bytes);
        let report = report.map_err(|failure| self.doubting(head.status, failure));
        match report.and_then(|report| report.rejecting(self.rejected)) {
            Ok(report) => {
                if self.starts_background {
                    settings.background.begin(&bytes);
                }
                Ok((bytes.into(), report))
            }
            Err(failure) if std::error::Error::source(&failure).is_some() => Err(failure),
            Err(failure) => {
                let kept =
                    Bytes::copy_from_slice(&bytes[..bytes.len().min(settings.max_error_body)]);
                Err(failure.with_source(self.reply(head, kept)))
            }
        }
    }

    async fn read_stream(&self, mut feed: Feed) -> Result<(Body, Report), Failure> {
        let largest = self.settings.max_held;
        let mut held = self.until_first_token(feed.hold(Stage::Thinking, largest)).await?;
        let is_whole = self.settings.hold == Hold::Whole;
        let until = if is_whole || feed.is_over() { Stage::Ended } else { Stage::Committed };
        if held == Held::Enough && feed.stage() < until {
            // From here on the feed keeps time, as it does for a live stream.
            held = exempt(feed.hold(until, largest)).await?;
        }
        if held == Held::Enough {
            held = feed.hold_for_count(largest).await?;
        }
        match held {
            Held::TooLarge if feed.stage() < Stage::Committed => Err(too_large(
                "what came before any content",
                largest,
                self.settings.limit_names[0],
            )),
            Held::Enough if feed.is_over() => {
                let report = feed.report()?;
                Ok((feed.into_whole(), report))
            }
            _ => Ok((feed.go_live(), Report::default())),
        }
    }

    async fn read_opaque(&self, head: &Parts, body: Body) -> Result<(Body, Report), Failure> {
        let (settings, length) = (&*self.settings, body.size_hint().exact());
        if body.is_end_stream() {
            return Ok((body, Report::default()));
        }
        let mut feed = self.feed(body, Opaque::default());
        let holds = settings.hold == Hold::Whole
            || (media::is_json(&head.headers) && !settings.own_handlers);
        let is_held = holds && self.hold_to_end(&mut feed, length).await?;
        if let Some(id) = self.follows.as_ref().filter(|_| is_held) {
            // Reading it also notes its size and its items, for the requests that continue it.
            let (reply, asked) = (feed.held.as_slice(), self.asked.clone());
            let tally = Tally::new(settings.dialect.clone(), asked);
            settings.background.hear(
                id,
                reply,
                tally.read_body(head.status, &head.headers, reply).ok(),
            );
        }
        let body = if is_held { feed.into_whole() } else { feed.go_live() };
        Ok((body.with_length(length), Report::default()))
    }

    /// Says whether all of the body could be held.
    async fn hold_to_end(&self, feed: &mut Feed, length: Option<u64>) -> Result<bool, Failure> {
        let largest = self.settings.max_held;
        if length.is_some_and(|length| length > largest as u64) {
            return Ok(false);
        }
        feed.held.expect(length);
        Ok(feed.hold(Stage::Ended, largest).await? == Held::Enough)
    }

    fn feed(&self, body: Body, reader: impl Reader) -> Feed {
        let settings = &*self.settings;
        let patience = Patience::new(settings.idle_timeout, settings.content_timeout);
        Feed::new(body, reader, self.rejected, patience, Buffer::new(self.buffer_limit.clone()))
    }

    fn reply(&self, head: &Parts, body: Bytes) -> Reply {
        Reply::new(head.status, head.headers.clone(), body, &self.asked.sent.secrets)
    }
}

/// The start and the end of a long prompt, which are what an error is likely to quote.
fn ends_of(prompt: &Bytes) -> Bytes {
    const END: usize = 8 << 10;
    match prompt.len().checked_sub(2 * END) {
        Some(middle) => [&prompt[..END], &prompt[END + middle..]].concat().into(),
        None => prompt.clone(),
    }
}
