//! The HTTP server behind `admin`, and its routes.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use http::{Method, Request, Response, StatusCode, header};
use hyper::body::Incoming;
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use percent_encoding::percent_decode_str;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::instance::Instance;
use super::metrics;
use super::status::Status;
use crate::gateway::Destination;

const MAX_CONNECTIONS: usize = 64;
const TIMEOUT: Duration = Duration::from_secs(20);

/// Accepts until it is dropped. The connections outlive it, so that a reload fails no probe.
pub async fn serve<S, A, F>(instance: Arc<Instance>, accept: impl Fn() -> F)
where
    S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
    F: Future<Output = std::io::Result<(S, A)>>,
{
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(permit) = permits.clone().acquire_owned().await {
        let Ok(stream) = accept().await.map(|(stream, _)| stream) else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let instance = instance.clone();
        tokio::spawn(async move {
            serve_connection(&instance, stream).await;
            drop(permit);
        });
    }
}

async fn serve_connection(instance: &Instance, stream: impl AsyncRead + AsyncWrite + Unpin) {
    let service =
        service_fn(|request| async move { Ok::<_, Infallible>(answer(instance, &request).await) });
    let mut builder = Builder::new();
    builder.timer(TokioTimer::new()).keep_alive(false).half_close(true);
    _ = timeout(TIMEOUT, builder.serve_connection(TokioIo::new(stream), service)).await;
}

async fn answer(instance: &Instance, request: &Request<Incoming>) -> Response<String> {
    if !matches!(*request.method(), Method::GET | Method::HEAD) {
        return text(StatusCode::METHOD_NOT_ALLOWED, "only GET is served here");
    }
    match request.uri().path() {
        "/healthz" => verdict(instance.liveness().await),
        "/readyz" => verdict(instance.readiness().and(instance.liveness().await)),
        "/status" => json(&Status::of(instance)),
        "/metrics" => match metrics::render(instance) {
            Ok(body) => response(StatusCode::OK, metrics::CONTENT_TYPE, body),
            Err(why) => text(StatusCode::INTERNAL_SERVER_ERROR, &why.to_string()),
        },
        "/explain" => explain(instance, request.uri().query().unwrap_or_default()).await,
        _ => text(StatusCode::NOT_FOUND, "try /healthz, /readyz, /metrics or /status"),
    }
}

async fn explain(instance: &Instance, query: &str) -> Response<String> {
    let target = query.split('&').find_map(|pair| pair.strip_prefix("target=")).unwrap_or_default();
    match percent_decode_str(target).decode_utf8_lossy().parse::<Destination>() {
        Ok(destination) => json(&instance.gateway().explain(&destination).await),
        Err(why) => text(StatusCode::BAD_REQUEST, &format!("bad target: {why}")),
    }
}

fn verdict(result: Result<(), String>) -> Response<String> {
    match result {
        Ok(()) => text(StatusCode::OK, "ok"),
        Err(why) => text(StatusCode::SERVICE_UNAVAILABLE, &why),
    }
}

fn text(status: StatusCode, line: &str) -> Response<String> {
    response(status, "text/plain; charset=utf-8", format!("{line}\n"))
}

fn json(value: &impl serde::Serialize) -> Response<String> {
    match serde_json::to_string(value) {
        Ok(json) => response(StatusCode::OK, "application/json", json + "\n"),
        Err(why) => text(StatusCode::INTERNAL_SERVER_ERROR, &why.to_string()),
    }
}

fn response(status: StatusCode, kind: &'static str, body: String) -> Response<String> {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static(kind));
    response
}
