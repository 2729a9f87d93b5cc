//! Changes parts of a body without copying the rest, so that order, spacing and numbers all survive.

use std::ops::Range;

use bytes::Bytes;

/// Puts `text` in place of `range`, which may be empty.
#[derive(Clone)]
pub(crate) struct Edit {
    pub(crate) range: Range<usize>,
    pub(crate) text: Bytes,
}

impl Edit {
    pub(crate) fn new(range: Range<usize>, text: impl Into<Bytes>) -> Self {
        Self { range, text: text.into() }
    }
}

/// The pieces of `original` with `edits` made, none of them empty. The edits must not overlap.
pub(super) fn pieces(original: &Bytes, edits: &mut [Edit]) -> Vec<Bytes> {
    edits.sort_by_key(|edit| (edit.range.start, edit.range.end));
    let (mut pieces, mut copied) = (Vec::with_capacity(2 * edits.len() + 1), 0);
    for Edit { range, text } in edits {
        pieces.extend([original.slice(copied..range.start), text.clone()]);
        copied = range.end;
    }
    pieces.push(original.slice(copied..));
    pieces.retain(|piece| !piece.is_empty());
    pieces
}
