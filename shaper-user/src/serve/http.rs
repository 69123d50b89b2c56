//! `GET /metrics`, and nothing else, within fixed limits of time, size and connections.

use std::{
    collections::VecDeque,
    convert::Infallible,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use hyper::{
    Method, Request, Response, StatusCode,
    body::Incoming,
    header::{ALLOW, CONTENT_TYPE, HeaderValue},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{Mutex, watch},
    task::JoinHandle,
    time::{sleep, timeout},
};

use super::blocking;
use crate::{
    kernel,
    views::metrics::{self, ConfigHealth},
};

/// Where `/metrics` is served unless another address is given.
pub const DEFAULT_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 9742);

/// For the request and the answer together. Each connection carries one request.
const LONGEST_CONNECTION: Duration = Duration::from_secs(5);
const LARGEST_REQUEST: usize = 16 * 1024;
const MOST_CONNECTIONS: usize = 64;
const RETRY: Duration = Duration::from_secs(1);

type Health = watch::Receiver<Option<ConfigHealth>>;

#[derive(Clone, Copy, Default)]
pub(super) enum Endpoint {
    #[default]
    Default,
    At(SocketAddr),
    Off,
}

pub(super) enum Listener {
    Open(TcpListener),
    /// Any user can take the default port first. That must not keep the limits from loading.
    Waiting,
    Off,
}

impl Endpoint {
    pub async fn open(self) -> Result<Listener> {
        Ok(match self {
            Self::Off => Listener::Off,
            Self::At(address) => Listener::Open(bind(address).await?),
            Self::Default => bind(DEFAULT_ADDRESS).await.map_or_else(
                |error| {
                    log::warn!("{error:#}; going on without /metrics until it can");
                    Listener::Waiting
                },
                Listener::Open,
            ),
        })
    }
}

async fn bind(address: SocketAddr) -> Result<TcpListener> {
    let listener = TcpListener::bind(address).await;
    let listener = listener.with_context(|| format!("cannot listen on {address}"))?;
    log::info!("metrics are at http://{}/metrics", listener.local_addr()?);
    Ok(listener)
}

impl Listener {
    pub async fn run(mut self, health: Health) -> Infallible {
        loop {
            match self {
                Self::Open(listener) => return accept(listener, health).await,
                Self::Off => return std::future::pending().await,
                Self::Waiting => {
                    sleep(RETRY).await;
                    self = bind(DEFAULT_ADDRESS).await.map_or(Self::Waiting, Self::Open);
                }
            }
        }
    }
}

async fn accept(listener: TcpListener, health: Health) -> Infallible {
    let health = Arc::new(Mutex::new(health));
    let mut open: VecDeque<JoinHandle<()>> = VecDeque::new();
    loop {
        let stream = match listener.accept().await {
            Ok((stream, _)) => stream,
            Err(error) => {
                log::warn!("cannot accept a connection: {error}");
                sleep(RETRY).await;
                continue;
            }
        };
        open.retain(|connection| !connection.is_finished());
        // The oldest makes room, so that idle connections cannot keep a scraper out.
        if open.len() == MOST_CONNECTIONS
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
            let _ = oldest.await;
        }
        open.push_back(tokio::spawn(converse(stream, Arc::clone(&health))));
    }
}

async fn converse(stream: TcpStream, health: Arc<Mutex<Health>>) {
    let service = service_fn(|request| answer(request, Arc::clone(&health)));
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(LARGEST_REQUEST)
        .max_header_size(LARGEST_REQUEST)
        .serve_connection(TokioIo::new(stream), service);
    // A client's mistakes are not logged, or any client could fill the log.
    let _ = timeout(LONGEST_CONNECTION, connection).await;
}

async fn answer(
    request: Request<Incoming>,
    health: Arc<Mutex<Health>>,
) -> Result<Response<String>, Infallible> {
    let (status, body) = match (request.method(), request.uri().path()) {
        (&Method::GET | &Method::HEAD, "/metrics") => match scrape(health).await {
            Ok(text) => (StatusCode::OK, text),
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}\n")),
        },
        (_, "/metrics") => (StatusCode::METHOD_NOT_ALLOWED, "/metrics is read-only\n".into()),
        _ => (StatusCode::NOT_FOUND, "shaper serves only /metrics\n".into()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().extend([
        (CONTENT_TYPE, HeaderValue::from_static(metrics::CONTENT_TYPE)),
        (ALLOW, HeaderValue::from_static("GET, HEAD")),
    ]);
    Ok(response)
}

/// Scrapes take turns. The thread keeps the lock, so that a client who hangs up frees no turn.
async fn scrape(health: Arc<Mutex<Health>>) -> Result<String> {
    let turn = health.lock_owned().await;
    blocking(move || Ok(metrics::render(kernel::snapshot(None)?, *turn.borrow()))).await
}
