//! Follows a gRPC response: it commits at the first message, and ends with a status.

use std::error::Error as _;

use bytes::Bytes;
use http::response::Parts;
use http::{HeaderMap, StatusCode};
use http_body::Frame;
use tonic::{Code, Status};
use tower_belay::Failure;

use super::reader::Reader;
use crate::dialect::{Reply, grpc as status};
use crate::model::{Stage, cut_short};
use crate::wire::errors;
use crate::wire::secrets::Secrets;

pub(super) struct MessageReader {
    secrets: Secrets,
    frame: Option<Frame<Bytes>>,
    /// The first message's flag and length, as far as they have come.
    prefix: Vec<u8>,
    received: u64,
    ended: bool,
}

impl MessageReader {
    /// `None` if the headers already hold the whole of a good response.
    pub(super) fn start(head: &mut Parts, secrets: &Secrets) -> Result<Option<Self>, Failure> {
        let reader = Self {
            secrets: secrets.clone(),
            frame: None,
            prefix: Vec::new(),
            received: 0,
            ended: false,
        };
        match status::read(&mut head.headers) {
            None => Ok(Some(reader)),
            Some(status) if status.code() == Code::Ok => Ok(None),
            Some(status) => {
                let own =
                    head.extensions.get::<Status>().and_then(|it| it.source()?.downcast_ref());
                let failure = own
                    .cloned()
                    .map(errors::of_handler)
                    .unwrap_or_else(|| status::judge(&status, secrets));
                Err(reader.with_reply(failure, &head.headers))
            }
        }
    }

    fn with_reply(&self, failure: Failure, headers: &HeaderMap) -> Failure {
        failure.with_source(Reply::new(
            StatusCode::OK,
            headers.clone(),
            Bytes::new(),
            &self.secrets,
        ))
    }
}

impl Reader for MessageReader {
    fn push(&mut self, frame: Option<Frame<Bytes>>) {
        self.frame = frame;
    }

    fn pull(&mut self) -> Result<Option<Frame<Bytes>>, Failure> {
        let Some(mut frame) = self.frame.take() else { return Ok(None) };
        if let Some(data) = frame.data_ref() {
            self.prefix.extend(data.iter().take(5 - self.prefix.len()));
            self.received += data.len() as u64;
        }
        if let Some(trailers) = frame.trailers_mut() {
            let status = status::read(trailers).ok_or_else(cut_short)?;
            if status.code() != Code::Ok {
                return Err(self.with_reply(status::judge(&status, &self.secrets), trailers));
            }
            self.ended = true;
        }
        Ok(Some(frame))
    }

    fn stage(&self) -> Stage {
        match self.prefix[..] {
            _ if self.ended => Stage::Ended,
            [_, a, b, c, d] if self.received - 5 >= u32::from_be_bytes([a, b, c, d]).into() => {
                Stage::Committed
            }
            _ => Stage::Opening,
        }
    }

    fn error_frame(&self, failure: &Failure) -> Option<Frame<Bytes>> {
        let mut trailers = HeaderMap::new();
        status::status_for(failure.clone()).add_header(&mut trailers).ok()?;
        Some(Frame::trailers(trailers))
    }

    /// A subscription ends only when its reader leaves.
    fn may_be_left(&self) -> bool {
        self.stage() >= Stage::Committed
    }
}
