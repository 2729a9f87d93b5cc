//! Finds the images, sounds and files in a prompt, which are not charged by their bytes.

use std::ops::Range;

use super::estimate::Medium;
use super::references::{Need, References};
use crate::wire::json::{Cursor, Invalid, Json};

const DEEPEST_PART: u8 = 8;
/// Shorter media cost little as text, and the list of them stays small beside the request.
const SHORTEST_MEDIA: usize = 256;

#[derive(Debug, Default, PartialEq)]
pub(super) struct Prompt {
    /// The addresses of the request's media, and the most tokens that those are likely to take.
    media: Vec<Range<usize>>,
    pub(super) media_tokens: u64,
    /// It asks for some of itself to be cached for an hour.
    pub(super) caches_for_an_hour: bool,
    pub(super) references: References,
}

/// What one object says about the media that it holds, in whatever order its fields come.
#[derive(Default)]
struct Part<'a> {
    payload: Option<(Medium, &'a [u8])>,
    media_type: Option<&'a [u8]>,
    kind: &'a [u8],
    file_id: Option<Json<'a>>,
    id: Option<Json<'a>>,
    has_role: bool,
    /// These are media only in a part of the right kind.
    result: &'a [u8],
    sealed: &'a [u8],
    ttl: &'a [u8],
}

impl Prompt {
    /// Consumes the value of one of the request's own fields.
    pub(super) fn read_field(
        &mut self,
        key: &[u8],
        cursor: &mut Cursor<'_>,
    ) -> Result<(), Invalid> {
        match key {
            b"messages" | b"input" | b"contents" | b"system" | b"images" | b"cache_control" => {
                self.read(key, cursor, 0)
            }
            _ => cursor.skip(),
        }
    }

    fn read(&mut self, parent: &[u8], cursor: &mut Cursor<'_>, depth: u8) -> Result<(), Invalid> {
        match cursor.peek() {
            Some(b'[') if depth < DEEPEST_PART => {
                cursor.array(|it| self.read(parent, it, depth + 1))
            }
            Some(b'{') if depth < DEEPEST_PART => self.read_object(parent, cursor, depth),
            // Ollama's.
            Some(b'"') if parent == b"images" => {
                cursor.value().map(|image| self.add(Medium::Image, image.text()))
            }
            _ => cursor.skip(),
        }
    }

    fn read_object(
        &mut self,
        parent: &[u8],
        cursor: &mut Cursor<'_>,
        depth: u8,
    ) -> Result<(), Invalid> {
        let mut part = Part::default();
        cursor.object(|key, cursor| match (cursor.peek(), key) {
            (Some(b'"'), _) => cursor.value().map(|value| {
                // Of two fields with one name, a server may read either.
                if matches!(key, b"file_id" | b"container_id" | b"approval_request_id")
                    || (parent, key) == (b"input", b"id")
                {
                    self.references.add(value, Need::Mention);
                }
                part.take(parent, key, value);
            }),
            // A tool's arguments and results are the user's own JSON, whatever their keys.
            (_, b"input" | b"args" | b"arguments" | b"response" | b"json") if depth > 0 => {
                cursor.skip()
            }
            _ => self.read(key, cursor, depth + 1),
        })?;

        let is_attachment = matches!(parent, b"file" | b"source" | b"image_file")
            || part.kind.starts_with(b"input_")
            || part.kind == b"container_upload";
        if let Some(id) = part.file_id.filter(|_| is_attachment) {
            self.references.add(id, Need::Attachment);
            self.add(if part.kind == b"input_image" { Medium::Image } else { Medium::File }, b"");
        }
        let is_reference =
            part.kind == b"item_reference" || (part.kind.is_empty() && !part.has_role);
        if let Some(id) = part.id.filter(|_| parent == b"input" && is_reference) {
            self.references.add(id, Need::Item);
        }
        self.caches_for_an_hour |= part.ttl == b"1h";
        if part.kind == b"image_generation_call" && !part.result.is_empty() {
            self.add(Medium::Image, part.result);
        }
        self.add(Medium::Sealed, part.sealed);
        if let Some((guess, payload)) = part.payload {
            let media_type = part.media_type.or(payload.strip_prefix(b"data:"));
            let medium = media_type.map_or(Some(guess), Medium::of);
            medium.into_iter().for_each(|medium| self.add(medium, payload));
        }
        Ok(())
    }

    /// The bytes and the likely tokens of all that is not media in `request`, which it was read from.
    pub(super) fn text(&mut self, request: &[u8]) -> (u64, u64) {
        let start = request.as_ptr().addr();
        let media = std::mem::take(&mut self.media).into_iter();
        let mut media = Vec::from_iter(media.map(|it| it.start - start..it.end - start));
        media.sort_by_key(|it| it.start);
        let bytes = request.len() - media.iter().map(Range::len).sum::<usize>();
        (bytes as u64, super::text::in_prompt(request, &media))
    }

    fn add(&mut self, medium: Medium, payload: &[u8]) {
        if payload.len() >= SHORTEST_MEDIA {
            let Range { start, end } = payload.as_ptr_range();
            self.media.push(start.addr()..end.addr());
        }
        self.media_tokens = self.media_tokens.saturating_add(medium.tokens(payload));
    }
}

impl<'a> Part<'a> {
    fn take(&mut self, parent: &[u8], key: &[u8], value: Json<'a>) {
        let text = value.inside_quotes().unwrap_or_default();
        let medium = match (parent, key) {
            (_, b"type") => return self.kind = text,
            (_, b"media_type" | b"mimeType" | b"mime_type") => return self.media_type = Some(text),
            (_, b"file_id") => return self.file_id = Some(value),
            (_, b"id") => return self.id = Some(value),
            (_, b"role") => return self.has_role = true,
            (_, b"result") => return self.result = text,
            (b"cache_control", b"ttl") => return self.ttl = text,
            (
                _,
                b"signature" | b"encrypted_content" | b"thoughtSignature" | b"thought_signature",
            )
            | (b"content" | b"reasoning_details", b"data") => return self.sealed = text,
            (b"source", b"url") if text.ends_with(b".pdf") => Medium::File,
            (_, b"image_url")
            | (b"image_url", b"url")
            | (b"source", b"url" | b"data" | b"bytes") => Medium::Image,
            (b"input_audio", b"data") | (b"audio_url", b"url") | (_, b"audio_url") => Medium::Sound,
            (_, b"file_data" | b"file_url" | b"fileUri" | b"file_uri")
            | (b"inlineData" | b"inline_data", b"data")
            | (b"video_url", b"url") => Medium::File,
            _ => return,
        };
        self.payload = Some((medium, text));
    }
}
