use crate::wire::json::Json;

/// Something to look for in a JSON body, at a [path](crate::wire::json).
#[derive(Clone, Copy, Debug)]
pub(crate) enum Sign {
    /// The key is there, even if it is null.
    Key(&'static str),
    /// The path leads to something that says anything.
    Filled(&'static str),
    /// The path leads to one of these strings.
    Is(&'static str, &'static [&'static str]),
    /// The path leads to a string that holds this one.
    Holds(&'static str, &'static str),
    /// The path leads to a value other than null and this JSON.
    IsNot(&'static str, &'static str),
    /// The second is looked for only where the first shows, so put the rarer one first.
    Both(&'static Sign, &'static Sign),
    /// The first shows, and the second does not.
    Unless(&'static Sign, &'static Sign),
}

impl Sign {
    /// Where it starts to show.
    pub(crate) fn path(self) -> &'static str {
        match self {
            Self::Key(path) | Self::Filled(path) | Self::Is(path, _) => path,
            Self::Holds(path, _) | Self::IsNot(path, _) => path,
            Self::Both(first, _) | Self::Unless(first, _) => first.path(),
        }
    }

    /// Whether a value at its [path](Self::path) is enough to tell.
    pub(crate) fn is_simple(self) -> bool {
        !matches!(self, Self::Both(..) | Self::Unless(..))
    }

    /// Whether `value`, found at its [path](Self::path), is what it looks for there.
    #[inline]
    pub(crate) fn fits(self, value: Json<'_>) -> bool {
        match self {
            Self::Key(_) => true,
            Self::Filled(_) => value.says_anything(),
            Self::Is(_, options) => value
                .inside_quotes()
                .is_some_and(|text| options.iter().any(|option| option.as_bytes() == text)),
            Self::Holds(_, part) => value
                .inside_quotes()
                .is_some_and(|text| text.windows(part.len()).any(|it| it == part.as_bytes())),
            Self::IsNot(_, literal) => !value.is_null() && !is_same(value, literal),
            Self::Both(first, _) | Self::Unless(first, _) => first.fits(value),
        }
    }

    pub(crate) fn shows(self, json: Json<'_>) -> bool {
        match self {
            Self::Both(first, second) => first.shows(json) && second.shows(json),
            Self::Unless(first, second) => first.shows(json) && !second.shows(json),
            _ => json.find(self.path(), |value| self.fits(value).then_some(())).is_some(),
        }
    }
}

fn is_same(value: Json<'_>, literal: &str) -> bool {
    // Spacing and escapes can differ, but not by so much that a large value need be built.
    let parse = |text| serde_json::from_slice::<serde_json::Value>(text).ok();
    value.text() == literal.as_bytes()
        || (value.text().len() <= 64 + 8 * literal.len()
            && parse(value.text()) == parse(literal.as_bytes()))
}
