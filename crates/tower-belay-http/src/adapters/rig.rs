//! rig on top of a protected client.

use bytes::Bytes;
use futures_util::TryStreamExt;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Request, Response};
use http_body_util::BodyExt;
use rig_http::http_client::{
    Error, HttpClientExt, LazyBody, MultipartForm, Result, StreamingResponse,
};
use tower_belay::Failure;

use crate::client::Client;
use crate::dialect::Reply;
use crate::wire::Body;

/// Give the client to a rig provider's `connect`. A provider's error reaches rig with its status
/// and body, and any other failure as `Error::Instance`.
impl HttpClientExt for Client {
    fn send<T, U>(
        &self,
        request: Request<T>,
    ) -> impl Future<Output = Result<Response<LazyBody<U>>>> + Send + 'static
    where
        T: Into<Bytes> + Send,
        U: From<Bytes> + Send + 'static,
    {
        whole(Client::send(self, request.map(Body::from)))
    }

    fn send_multipart<U>(
        &self,
        request: Request<MultipartForm>,
    ) -> impl Future<Output = Result<Response<LazyBody<U>>>> + Send + 'static
    where
        U: From<Bytes> + Send + 'static,
    {
        let (mut head, form) = request.into_parts();
        let (boundary, body) = form.encode();
        let client = self.clone();
        async move {
            let media_type = format!("multipart/form-data; boundary={boundary}");
            head.headers.insert(CONTENT_TYPE, HeaderValue::try_from(media_type)?);
            whole(Client::send(&client, Request::from_parts(head, Body::from(body)))).await
        }
    }

    fn send_streaming<T>(
        &self,
        request: Request<T>,
    ) -> impl Future<Output = Result<StreamingResponse>> + Send
    where
        T: Into<Bytes> + Send,
    {
        let sending = Client::send(self, request.map(Body::from));
        async move {
            let response = sending.await.map_err(for_rig)?;
            Ok(response.map(|body| Box::pin(body.into_data_stream().map_err(Error::instance)) as _))
        }
    }
}

async fn whole<U: From<Bytes> + 'static>(
    sending: impl Future<Output = std::result::Result<Response<Body>, Failure>>,
) -> Result<Response<LazyBody<U>>> {
    let read = |body: Body| async { body.bytes().await.map(U::from).map_err(Error::instance) };
    Ok(sending.await.map_err(for_rig)?.map(|body| Box::pin(read(body)) as _))
}

fn for_rig(failure: Failure) -> Error {
    let Some(reply) = Reply::error_to_pass_on(&failure) else { return Error::instance(failure) };
    let body = String::from_utf8_lossy(reply.body()).into_owned();
    Error::non_success_with_details(reply.status(), reply.headers().clone(), body)
}
