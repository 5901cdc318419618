//! The admin endpoint: health, and what the commands ask the running daemon. It changes nothing.

pub mod client;
pub mod explain;
mod metrics;
pub mod probe;
pub mod status;

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};

use http::{Method, Request, Response, StatusCode, header};
use hyper::body::Incoming;
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::{Mutex, MutexGuard};
use percent_encoding::percent_decode_str;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use self::status::ListenerStatus;
pub use self::status::Status;
use crate::discover::{Discovery, SourceStatus};
use crate::gateway::{Gateway, Question};
use crate::inbound::Inbound;

const MAX_CONNECTIONS: usize = 64;
const TIMEOUT: Duration = Duration::from_secs(20);

/// What the endpoint answers from. It lasts across reloads.
pub struct Endpoint {
    pub service: Arc<Inbound>,
    started: Instant,
    start_time: SystemTime,
    view: Mutex<View>,
    seats: Arc<Semaphore>,
}

/// What only the daemon knows.
#[derive(Clone, Default)]
pub struct View {
    pub listeners: Vec<ListenerStatus>,
    /// The listener that shows whether the daemon is alive.
    pub knocked: Option<SocketAddr>,
    /// Weak, as the daemon says when discovery ends.
    pub discovery: Weak<Discovery>,
    /// When it was, and why it failed.
    pub last_reload: Option<(Instant, Option<String>)>,
}

impl Endpoint {
    pub fn new(service: Arc<Inbound>) -> Arc<Self> {
        Arc::new(Self {
            service,
            started: Instant::now(),
            start_time: SystemTime::now(),
            view: Mutex::default(),
            seats: Arc::new(Semaphore::new(MAX_CONNECTIONS)),
        })
    }

    pub fn view(&self) -> MutexGuard<'_, View> {
        self.view.lock()
    }

    /// Accepts until it is dropped. The connections outlive it, so that a reload fails no probe.
    pub async fn serve<S, A, F>(self: Arc<Self>, accept: impl Fn() -> F)
    where
        S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
        F: Future<Output = std::io::Result<(S, A)>>,
    {
        while let Ok(seat) = self.seats.clone().acquire_owned().await {
            let Ok(stream) = accept().await.map(|(stream, _)| stream) else {
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            let endpoint = self.clone();
            tokio::spawn(async move {
                endpoint.converse(stream).await;
                drop(seat);
            });
        }
    }

    async fn converse(&self, stream: impl AsyncRead + AsyncWrite + Unpin) {
        let service =
            service_fn(|request| async move { Ok::<_, Infallible>(self.answer(&request).await) });
        let mut builder = Builder::new();
        builder.timer(TokioTimer::new()).keep_alive(false).half_close(true);
        _ = timeout(TIMEOUT, builder.serve_connection(TokioIo::new(stream), service)).await;
    }

    async fn answer(&self, request: &Request<Incoming>) -> Response<String> {
        if !matches!(*request.method(), Method::GET | Method::HEAD) {
            return text(StatusCode::METHOD_NOT_ALLOWED, "only GET is served here");
        }
        match request.uri().path() {
            "/healthz" => verdict(self.liveness().await),
            "/readyz" => verdict(self.readiness().and(self.liveness().await)),
            "/status" => json(&self.status()),
            "/metrics" => match self.metrics() {
                Ok(body) => response(StatusCode::OK, metrics::CONTENT_TYPE, body),
                Err(why) => text(StatusCode::INTERNAL_SERVER_ERROR, &why.to_string()),
            },
            "/explain" => self.explain(request.uri().query().unwrap_or_default()).await,
            _ => text(StatusCode::NOT_FOUND, "try /healthz, /readyz, /metrics or /status"),
        }
    }

    async fn explain(&self, query: &str) -> Response<String> {
        let target =
            query.split('&').find_map(|pair| pair.strip_prefix("target=")).unwrap_or_default();
        match percent_decode_str(target).decode_utf8_lossy().parse::<Question>() {
            Ok(question) => json(&self.gateway().explain(&question).await),
            Err(why) => text(StatusCode::BAD_REQUEST, &format!("bad target: {why}")),
        }
    }

    fn gateway(&self) -> Arc<Gateway> {
        self.service.snapshot.load().gateway.clone()
    }

    fn sources(&self) -> Vec<SourceStatus> {
        let discovery = self.view().discovery.upgrade();
        discovery.map(|discovery| discovery.status()).unwrap_or_default()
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
