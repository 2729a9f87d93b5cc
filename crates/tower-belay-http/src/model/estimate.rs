//! How many tokens a prompt's parts are likely to take, from what providers charge for them.

/// For text that cannot be read. English takes a token for about four bytes, and code more.
pub(super) fn unread_text(bytes: u64) -> u64 {
    bytes.saturating_mul(2).div_ceil(7)
}

/// A body that cannot be read, being an upload or too large to hold, is mostly files.
pub(super) fn unread(bytes: u64) -> u64 {
    bytes / FILE_BYTES_A_TOKEN
}

/// Providers scale an image down, so its bytes do not matter. This is the most that Claude charges.
const IMAGE: u64 = 4_784;
/// Gemini charges 32 tokens for a second, which is 2 kB of speech at the least, or 16 kB as WAV.
const SOUND_BYTES_A_TOKEN: u64 = 64;
const WAV_BYTES_A_TOKEN: u64 = 500;
/// A page of a PDF takes up to about 3,000 tokens, and typically 75 kB.
const FILE_BYTES_A_TOKEN: u64 = 25;
const PAGE: u64 = 3_000;
/// For a file or a conversation whose size the request does not show.
pub(super) const UNSEEN: u64 = 10_000;

#[derive(Clone, Copy)]
pub(super) enum Medium {
    Image,
    Sound,
    File,
    /// A model's own reasoning, which it has signed or encrypted.
    Sealed,
}

impl Medium {
    /// `None` for text.
    pub(super) fn of(media_type: &[u8]) -> Option<Self> {
        match media_type.get(..5) {
            Some(b"image") => Some(Self::Image),
            Some(b"audio") => Some(Self::Sound),
            Some([b't', b'e', b'x', b't', _]) => None,
            _ => Some(Self::File),
        }
    }

    /// `payload` is base64, a data URL, a link, or empty for a stored file.
    pub(super) fn tokens(self, payload: &[u8]) -> u64 {
        let start = &payload[..payload.len().min(64)];
        let is_link = payload.is_empty() || (start.contains(&b':') && !start.starts_with(b"data:"));
        let bytes = payload.len() as u64 * 3 / 4;
        match self {
            Self::Image => IMAGE,
            Self::Sealed => unread_text(bytes),
            _ if is_link => UNSEEN,
            // The base64 of `RIFF`.
            Self::Sound if start.windows(5).any(|it| it == b"UklGR") => bytes / WAV_BYTES_A_TOKEN,
            Self::Sound => bytes / SOUND_BYTES_A_TOKEN,
            Self::File => PAGE.max(bytes / FILE_BYTES_A_TOKEN),
        }
    }
}
