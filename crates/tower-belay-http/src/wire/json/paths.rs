use super::{Cursor, Invalid, Json};

/// Any number of paths, each with a tag, to be looked for in one pass.
pub(crate) struct Paths<T> {
    tags: Vec<T>,
    keys: Vec<(Box<[u8]>, Self)>,
    elements: Option<Box<Self>>,
}

impl<T> Default for Paths<T> {
    fn default() -> Self {
        Self { tags: Vec::new(), keys: Vec::new(), elements: None }
    }
}

impl<T> Paths<T> {
    pub(crate) fn add(&mut self, path: &str, tag: T) {
        let steps = path.split('/').filter(|step| !step.is_empty());
        let end = steps.fold(self, |node, step| match step {
            "*" => node.elements.get_or_insert_default(),
            _ => {
                let known = node.keys.iter().position(|(key, _)| **key == *step.as_bytes());
                let index = known.unwrap_or_else(|| {
                    node.keys.push((step.as_bytes().into(), Self::default()));
                    node.keys.len() - 1
                });
                &mut node.keys[index].1
            }
        });
        end.tags.push(tag);
    }

    /// Checks all of `text`, and visits each tagged value once the values inside it have been.
    pub(crate) fn scan<'a>(
        &self,
        text: &'a [u8],
        visit: &mut impl FnMut(&T, Json<'a>),
    ) -> Result<Json<'a>, Invalid> {
        let mut cursor = Cursor::skimming_numbers(text);
        let whole = self.read(&mut cursor, visit)?;
        cursor.end().map(|()| whole)
    }

    fn read<'a>(
        &self,
        cursor: &mut Cursor<'a>,
        visit: &mut impl FnMut(&T, Json<'a>),
    ) -> Result<Json<'a>, Invalid> {
        let value = cursor.spanning(|cursor| match (cursor.peek(), &self.elements) {
            (Some(b'{'), _) if !self.keys.is_empty() => cursor.object(|key, cursor| {
                let matches = |known: &[u8]| known.first() == key.first() && known == key;
                match self.keys.iter().find(|(known, _)| matches(known)) {
                    Some((_, inner)) => inner.read(cursor, visit).map(drop),
                    None => cursor.skip(),
                }
            }),
            (Some(b'['), Some(inner)) => cursor.array(|cursor| inner.read(cursor, visit).map(drop)),
            _ => cursor.skip(),
        })?;
        self.tags.iter().for_each(|tag| visit(tag, value));
        Ok(value)
    }
}
