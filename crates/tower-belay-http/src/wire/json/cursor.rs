//! Steps through JSON text once, checking its syntax and building nothing.

use std::borrow::Cow;

use super::Json;
use super::scan::{closing_quote, plain_numbers};

/// In bytes.
const LONG_LIST: usize = 1_024;

/// Where the text stops being JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("invalid JSON at byte {0}")]
pub(crate) struct Invalid(pub(crate) usize);

pub(crate) struct Cursor<'a> {
    text: &'a [u8],
    at: usize,
    checks_strings: bool,
    skims_numbers: bool,
}

impl<'a> Cursor<'a> {
    pub(crate) fn new(text: &'a [u8]) -> Self {
        Self { text, at: 0, checks_strings: true, skims_numbers: false }
    }

    /// Looks only for where each string ends. That is several times quicker for a prompt full of
    /// escapes, whose backend will check it anyway.
    pub(crate) fn trusting_strings(text: &'a [u8]) -> Self {
        Self { checks_strings: false, ..Self::new(text) }
    }

    /// In a long list of numbers, checks only that each byte could be part of one. Embeddings are
    /// passed on as they came, so all that matters is that they are whole.
    pub(super) fn skimming_numbers(text: &'a [u8]) -> Self {
        Self { skims_numbers: true, ..Self::new(text) }
    }

    /// The first byte of the next token.
    #[inline]
    pub(crate) fn peek(&mut self) -> Option<u8> {
        loop {
            match *self.text.get(self.at)? {
                b' ' | b'\n' | b'\r' | b'\t' => self.at += 1,
                byte => return Some(byte),
            }
        }
    }

    /// Runs `read`, which must consume one value, and returns that value.
    #[inline]
    pub(crate) fn spanning(
        &mut self,
        read: impl FnOnce(&mut Self) -> Result<(), Invalid>,
    ) -> Result<Json<'a>, Invalid> {
        self.peek();
        let start = self.at;
        read(self)?;
        Ok(Json(&self.text[start..self.at]))
    }

    #[inline]
    pub(crate) fn value(&mut self) -> Result<Json<'a>, Invalid> {
        self.spanning(Self::skip)
    }

    /// Reads an object. `field` gets each key, and must consume its value.
    #[inline]
    pub(crate) fn object(
        &mut self,
        mut field: impl FnMut(&[u8], &mut Self) -> Result<(), Invalid>,
    ) -> Result<(), Invalid> {
        self.list([b'{', b'}'], |cursor| field(&cursor.key()?, cursor))
    }

    /// Reads an array. `element` must consume one value.
    #[inline]
    pub(crate) fn array(
        &mut self,
        element: impl FnMut(&mut Self) -> Result<(), Invalid>,
    ) -> Result<(), Invalid> {
        self.list([b'[', b']'], element)
    }

    /// Checks that nothing follows.
    pub(crate) fn end(&mut self) -> Result<(), Invalid> {
        self.peek().map_or(Ok(()), |_| Err(Invalid(self.at)))
    }

    /// Consumes one value. It does not recurse, so nesting costs one bit for each level.
    pub(crate) fn skip(&mut self) -> Result<(), Invalid> {
        let mut nesting = Nesting::default();
        loop {
            match self.peek() {
                Some(b'"') => self.string()?,
                Some(b'-' | b'0'..=b'9') => self.number()?,
                Some(b'[') if self.skims_numbers && self.long_list_of_numbers() => {}
                Some(open @ (b'{' | b'[')) => {
                    self.at += 1;
                    let is_object = open == b'{';
                    if !self.eat(if is_object { b'}' } else { b']' }) {
                        nesting.push(is_object);
                        self.skip_key(is_object)?;
                        continue;
                    }
                }
                _ => self.literal()?,
            }
            loop {
                let Some(is_object) = nesting.innermost() else { return Ok(()) };
                if self.eat(b',') {
                    break self.skip_key(is_object)?;
                }
                self.expect(if is_object { b'}' } else { b']' })?;
                nesting.pop();
            }
        }
    }

    #[inline]
    fn list(
        &mut self,
        [open, close]: [u8; 2],
        mut item: impl FnMut(&mut Self) -> Result<(), Invalid>,
    ) -> Result<(), Invalid> {
        self.expect(open)?;
        if self.eat(close) {
            return Ok(());
        }
        loop {
            item(self)?;
            if !self.eat(b',') {
                return self.expect(close);
            }
        }
    }

    #[inline]
    fn key(&mut self) -> Result<Cow<'a, [u8]>, Invalid> {
        self.peek();
        let start = self.at;
        let plain = self.text.get(start) == Some(&b'"') && self.plain_string();
        let key = if plain {
            Cow::Borrowed(&self.text[start + 1..self.at - 1])
        } else {
            let text = self.spanning(Self::string)?.as_str().unwrap_or_default();
            Cow::Owned(text.into_owned().into_bytes())
        };
        self.expect(b':').map(|()| key)
    }

    #[inline]
    fn skip_key(&mut self, is_object: bool) -> Result<(), Invalid> {
        if is_object {
            self.peek();
            self.string()?;
            self.expect(b':')?;
        }
        Ok(())
    }

    /// Consumes a short string of printable ASCII with no escapes, which most are.
    #[inline]
    fn plain_string(&mut self) -> bool {
        const SHORT: usize = 48;
        let rest = &self.text[self.at + 1..];
        let stop =
            rest.iter().take(SHORT).position(|it| matches!(it, b'"' | b'\\' | ..b' ' | 0x80..));
        let end = stop.filter(|stop| rest[*stop] == b'"');
        self.at += end.map_or(0, |end| end + 2);
        end.is_some()
    }

    #[inline]
    fn string(&mut self) -> Result<(), Invalid> {
        if self.text.get(self.at) != Some(&b'"') {
            return Err(Invalid(self.at));
        }
        if self.plain_string() { Ok(()) } else { self.long_string() }
    }

    fn long_string(&mut self) -> Result<(), Invalid> {
        let rest = &self.text[self.at + 1..];
        let end = closing_quote(rest);
        let end = end.filter(|end| !self.checks_strings || is_well_formed(&rest[..*end]));
        self.at += end.ok_or(Invalid(self.at))? + 2;
        Ok(())
    }

    #[inline]
    fn number(&mut self) -> Result<(), Invalid> {
        let (text, mut at) = (self.text, self.at);
        at += usize::from(text[at] == b'-');
        at = if text.get(at) == Some(&b'0') { at + 1 } else { digits(text, at)? };
        if text.get(at) == Some(&b'.') {
            at = digits(text, at + 1)?;
        }
        if matches!(text.get(at), Some(b'e' | b'E')) {
            at = digits(text, at + 1 + usize::from(matches!(text.get(at + 1), Some(b'+' | b'-'))))?;
        }
        self.at = at;
        Ok(())
    }

    fn long_list_of_numbers(&mut self) -> bool {
        let rest = &self.text[self.at + 1..];
        let length = plain_numbers(rest);
        let is_one = length >= LONG_LIST && rest.get(length) == Some(&b']');
        self.at += if is_one { length + 2 } else { 0 };
        is_one
    }

    fn literal(&mut self) -> Result<(), Invalid> {
        let rest = &self.text[self.at..];
        let word = ["null", "true", "false"].into_iter().find(|it| rest.starts_with(it.as_bytes()));
        self.at += word.ok_or(Invalid(self.at))?.len();
        Ok(())
    }

    #[inline]
    fn eat(&mut self, byte: u8) -> bool {
        let found = self.peek() == Some(byte);
        self.at += usize::from(found);
        found
    }

    #[inline]
    fn expect(&mut self, byte: u8) -> Result<(), Invalid> {
        if self.eat(byte) { Ok(()) } else { Err(Invalid(self.at)) }
    }
}

/// The end of one or more digits.
#[inline]
fn digits(text: &[u8], start: usize) -> Result<usize, Invalid> {
    match text.iter().skip(start).take_while(|it| it.is_ascii_digit()).count() {
        0 => Err(Invalid(start)),
        count => Ok(start + count),
    }
}

/// Whether the inside of a string is UTF-8 with no control characters, and only valid escapes.
fn is_well_formed(inside: &[u8]) -> bool {
    let mut rest = inside;
    while let Some(at) = memchr::memchr(b'\\', rest) {
        rest = match &rest[at + 1..] {
            [b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', rest @ ..] => rest,
            [b'u', a, b, c, d, rest @ ..]
                if [a, b, c, d].iter().all(|it| it.is_ascii_hexdigit()) =>
            {
                rest
            }
            _ => return false,
        };
    }
    inside.iter().copied().min().is_none_or(|least| least >= b' ') && str::from_utf8(inside).is_ok()
}

/// Whether each open container is an object. The innermost 64 need no allocation.
#[derive(Default)]
struct Nesting {
    depth: usize,
    inner: u64,
    outer: Vec<u64>,
}

impl Nesting {
    #[inline]
    fn push(&mut self, is_object: bool) {
        if self.depth > 0 && self.depth.is_multiple_of(64) {
            self.outer.push(self.inner);
        }
        (self.depth, self.inner) = (self.depth + 1, self.inner << 1 | u64::from(is_object));
    }

    #[inline]
    fn pop(&mut self) {
        (self.depth, self.inner) = (self.depth - 1, self.inner >> 1);
        if self.depth.is_multiple_of(64) {
            self.inner = self.outer.pop().unwrap_or_default();
        }
    }

    #[inline]
    fn innermost(&self) -> Option<bool> {
        (self.depth > 0).then_some(self.inner & 1 == 1)
    }
}
