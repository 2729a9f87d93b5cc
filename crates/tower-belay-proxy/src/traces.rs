//! Exports traces by OTLP over HTTP, if the standard `OTEL_*` variables ask for that.

use std::collections::HashMap;
use std::env;

use anyhow::Context;
use http::request::Parts;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing::{Span, Subscriber};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::Layer;
use tracing_subscriber::registry::LookupSpan;

use crate::paths::Path;

pub(crate) struct Traces(SdkTracerProvider);

impl Traces {
    pub(crate) fn from_environment() -> anyhow::Result<Option<Self>> {
        let value = |name| env::var(name).unwrap_or_default().to_lowercase();
        let is_set = |name| !value(name).is_empty();
        let is_asked = is_set("OTEL_EXPORTER_OTLP_ENDPOINT")
            || is_set("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
            || value("OTEL_TRACES_EXPORTER") == "otlp";
        if !is_asked
            || value("OTEL_SDK_DISABLED") == "true"
            || value("OTEL_TRACES_EXPORTER") == "none"
        {
            return Ok(None);
        }
        let exporter = opentelemetry_otlp::SpanExporter::builder().with_http().build();
        let exporter = exporter.context("the OTEL_* variables cannot be used")?;
        let is_named = is_set("OTEL_SERVICE_NAME")
            || value("OTEL_RESOURCE_ATTRIBUTES").contains("service.name=");
        let resource = if is_named {
            Resource::builder()
        } else {
            Resource::builder().with_service_name("belay")
        };
        Ok(Some(Self(
            SdkTracerProvider::builder()
                .with_resource(resource.build())
                .with_batch_exporter(exporter)
                .build(),
        )))
    }

    pub(crate) fn layer<S: Subscriber + for<'a> LookupSpan<'a>>(&self) -> impl Layer<S> + use<S> {
        tracing_opentelemetry::layer().with_tracer(self.0.tracer("belay"))
    }

    /// Sends the spans that are still waiting.
    pub(crate) async fn finish(self) {
        _ = tokio::task::spawn_blocking(move || self.0.shutdown()).await;
    }
}

/// A request's span, in its caller's trace.
pub(crate) fn span_of(head: &Parts) -> Span {
    if Path::is_monitoring(head.uri.path()) {
        return Span::none();
    }
    let span = tracing::info_span!(
        "request",
        otel.kind = "server",
        http.request.method = head.method.as_str()
    );
    if !span.is_disabled() {
        let header =
            |name: &str| Some((name.to_owned(), head.headers.get(name)?.to_str().ok()?.to_owned()));
        let headers: HashMap<_, _> =
            ["traceparent", "tracestate"].into_iter().filter_map(header).collect();
        _ = span.set_parent(TraceContextPropagator::new().extract(&headers));
    }
    span
}
