//! Each service's body, with text kept as text and cut to fit.

use base64::prelude::{BASE64_STANDARD, Engine};
use hmac::{Hmac, KeyInit, Mac};
use serde_json::{Value, json};
use sha2::Sha256;

use crate::Notice;

#[derive(Clone)]
pub(super) enum Service {
    Json,
    Slack,
    Feishu { secret: Option<String> },
    WeCom,
}

impl Service {
    /// `now` is in seconds since the Unix epoch.
    pub(super) fn payload(&self, notice: &Notice, now: u64) -> Value {
        match self {
            Self::Json => {
                json!(Notice { text: fit(&notice.text, 64_000, String::from), ..notice.clone() })
            }
            // Slack advises 4,000 characters. Links, mentions and commands all begin with `<`.
            Self::Slack => {
                let escape = |character| match character {
                    '&' => "&amp;".into(),
                    '<' => "&lt;".into(),
                    '>' => "&gt;".into(),
                    other => String::from(other),
                };
                let text = fit(&unmention(&notice.text), 4_000, escape);
                json!({ "text": text, "mrkdwn": false, "unfurl_links": false, "unfurl_media": false })
            }
            // The limit of 20 KB is on the whole body, and JSON can double the size of the text.
            Self::Feishu { secret } => {
                let text = fit(&unmention(&notice.text).replace("](", "] ("), 9_900, untag);
                let mut body = json!({ "msg_type": "text", "content": { "text": text } });
                if let Some(secret) = secret {
                    (body["timestamp"], body["sign"]) =
                        (now.to_string().into(), sign(now, secret).into());
                }
                body
            }
            Self::WeCom => {
                json!({ "msgtype": "text", "text": { "content": fit(&unmention(&notice.text), 2_048, untag) } })
            }
        }
    }
}

/// Feishu's `<at>` and WeCom's `<@id>` have no escape, so the brackets become full-width ones.
fn untag(character: char) -> String {
    String::from(match character {
        '<' => '＜',
        '>' => '＞',
        other => other,
    })
}

fn unmention(text: &str) -> String {
    let crowds = ["all", "channel", "everyone", "here", "所有人"];
    crowds
        .iter()
        .fold(text.into(), |text, crowd| text.replace(&format!("@{crowd}"), &format!("＠{crowd}")))
}

/// Escapes `text`, and ends it with an ellipsis if it would be over `limit` bytes.
fn fit(text: &str, limit: usize, escape: impl Fn(char) -> String) -> String {
    let (mut fitted, mut before_ellipsis) = (String::new(), 0);
    for character in text.chars().filter(|it| !it.is_control() || matches!(it, '\n' | '\t')) {
        fitted += &escape(character);
        if fitted.len() > limit {
            return format!("{}…", &fitted[..before_ellipsis]);
        }
        if fitted.len() + '…'.len_utf8() <= limit {
            before_ellipsis = fitted.len();
        }
    }
    fitted
}

/// The timestamp and the secret are the key, and the message is empty.
fn sign(timestamp: u64, secret: &str) -> String {
    let key = format!("{timestamp}\n{secret}");
    let mac =
        Hmac::<Sha256>::new_from_slice(key.as_bytes()).expect("HMAC takes a key of any length");
    BASE64_STANDARD.encode(mac.finalize().into_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn feishus_signature_matches_one_made_with_openssl() {
        // printf '' | openssl dgst -sha256 -hmac $'1767225600\nsecret' -binary | base64
        assert_eq!(sign(1_767_225_600, "secret"), "wX758XZ/EWLFBznsguE6uErE0731VsIgNFLkdifOEsk=");
    }

    #[test]
    fn text_is_cut_between_characters_and_never_inside_an_escape() {
        assert_eq!(fit("åååå", 8, String::from), "åååå");
        assert_eq!(fit("ååååå", 8, String::from), "åå…");
        let payload = Service::Slack.payload(&Notice::message("&".repeat(900)), 0);
        assert_eq!(payload["text"], "&amp;".repeat(799) + "…");
    }
}
