//! Python's servers redirect `/items` to `/items/`, or back.

use http::header::LOCATION;
use http::{Request, Response, Uri};

/// Where to send `request` again, if `response` asks only for a last slash to be added or removed.
pub(crate) fn with_other_slash<A, B>(request: &Request<A>, response: &Response<B>) -> Option<Uri> {
    let has_not_run = match response.status().as_u16() {
        307 | 308 => true,
        301 | 302 => request.method().is_safe(),
        _ => false,
    };
    let location = response.headers().get(LOCATION).filter(|_| has_not_run)?;
    let (asked, location) = (request.uri(), Uri::try_from(location.as_bytes()).ok()?);
    let [old, new] = [asked, &location].map(|it| it.path().trim_end_matches('/'));
    (old == new && asked.path() != location.path()).then_some(())?;
    let query = asked.query().map(|it| format!("?{it}")).unwrap_or_default();
    let mut parts = asked.clone().into_parts();
    parts.path_and_query = format!("{}{query}", location.path()).parse().ok();
    Uri::from_parts(parts).ok()
}
