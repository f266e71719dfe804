//! `metrics listen`: serves the metrics and a health check over HTTP.
//!
//! One thread serves all clients asynchronously, so a slow client delays no other. The daemons are
//! asked on other threads.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Mutex;
use tokio::task::JoinHandle;

use crate::cli::output::print;
use crate::cli::target::Target;
use crate::util::error::Failure;
use crate::util::printable;

/// The limit on open connections. At the limit, a new connection closes the oldest connection that has
/// not sent its request. If all have sent one, it closes the oldest. So idle clients cannot block a scrape.
const MAX_CONNECTIONS: usize = 128;
/// How long a client may take to send its request and to read the response.
const CONNECTION_TIMEOUT: Duration = Duration::from_mins(1);
/// The limit on a request's line and headers.
const MAX_REQUEST_BYTES: usize = 64 << 10;
/// How long to wait after a connection could not be accepted, for example for lack of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
/// The media type of Prometheus's text format. It suits the other responses too.
const TEXT: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Finds the links to report. It is called for each page, because links come and go.
type FindLinks = Arc<dyn Fn() -> Result<Vec<Target>, Failure> + Send + Sync>;

/// Serves until SIGTERM or SIGINT.
pub(in crate::cli) fn run(
    address: SocketAddr,
    find_links: impl Fn() -> Result<Vec<Target>, Failure> + Send + Sync + 'static,
) -> Result<(), Failure> {
    let find_links: FindLinks = Arc::new(find_links);
    let site = Arc::new(Site {
        metrics: Page::new(Arc::clone(&find_links), super::show),
        health: Page::new(find_links, super::health),
    });
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(Failure::cannot("start the server"))?;
    let outcome = runtime.block_on(async {
        // The first process of a container ignores a signal for which it has no handler.
        let catch = |kind| signal(kind).map_err(Failure::cannot("catch signals"));
        let (mut terminate, mut interrupt) =
            (catch(SignalKind::terminate())?, catch(SignalKind::interrupt())?);
        let listener = listen(address).await?;
        tokio::select! {
            () = accept_clients(listener, site) => {}
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        Ok(())
    });
    // A thread may still be waiting for a daemon.
    runtime.shutdown_background();
    outcome
}

async fn listen(address: SocketAddr) -> Result<TcpListener, Failure> {
    let failed = |error: io::Error| match error.kind() {
        io::ErrorKind::AddrInUse => {
            Failure::refused(format!("{address} is in use by another program; choose another port"))
        }
        io::ErrorKind::AddrNotAvailable => Failure::refused(format!(
            "{} is not an address of this host; give one that `ip address` lists",
            address.ip()
        )),
        _ => Failure::cannot(format!("listen at {address}"))(error),
    };
    let listener = TcpListener::bind(address).await.map_err(failed)?;
    print(&format!("serving http://{}/metrics\n", listener.local_addr().map_err(failed)?))?;
    Ok(listener)
}

struct Client {
    task: JoinHandle<()>,
    /// Whether the client has sent its whole request. Relaxed ordering is enough, because one thread
    /// serves all clients.
    has_request: Arc<AtomicBool>,
}

async fn accept_clients(listener: TcpListener, site: Arc<Site>) {
    // The oldest client is first.
    let mut clients: Vec<Client> = Vec::new();
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        clients.retain(|client| !client.task.is_finished());
        if clients.len() >= MAX_CONNECTIONS {
            let idle = clients.iter().position(|client| !client.has_request.load(Relaxed));
            let task = clients.remove(idle.unwrap_or(0)).task;
            task.abort();
            // The client's socket is closed only when its task has ended.
            let _ = task.await;
        }
        let has_request = Arc::default();
        let task = tokio::spawn(serve(socket, Arc::clone(&site), Arc::clone(&has_request)));
        clients.push(Client { task, has_request });
    }
}

/// Answers one request, and closes the connection.
async fn serve(socket: TcpStream, site: Arc<Site>, has_request: Arc<AtomicBool>) {
    let respond = service_fn(|request| async {
        has_request.store(true, Relaxed);
        Ok::<_, Infallible>(site.respond(request).await)
    });
    let connection = http1::Builder::new()
        .keep_alive(false)
        .half_close(true)
        .max_buf_size(MAX_REQUEST_BYTES)
        .serve_connection(TokioIo::new(socket), respond);
    // An error concerns only this client, and logging it would let any client fill the log.
    let _ = tokio::time::timeout(CONNECTION_TIMEOUT, connection).await;
}

struct Site {
    metrics: Page,
    health: Page,
}

impl Site {
    async fn respond(&self, request: Request<Incoming>) -> Response<Full<Bytes>> {
        let (status, text) = match (request.method(), request.uri().path()) {
            (&Method::GET | &Method::HEAD, "/metrics") => self.metrics.get().await,
            (&Method::GET | &Method::HEAD, "/healthz") => self.health.get().await,
            (&Method::GET | &Method::HEAD, _) => {
                (StatusCode::NOT_FOUND, "the pages are /metrics and /healthz\n".into())
            }
            _ => (StatusCode::METHOD_NOT_ALLOWED, "use GET\n".into()),
        };
        let mut response = Response::new(Full::new(text));
        *response.status_mut() = status;
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(TEXT));
        response.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
        response
    }
}

/// The status and the body of a response.
type Contents = (StatusCode, Bytes);

/// A page that is made by asking the daemons. Requests that arrive meanwhile share the result, so a
/// flood of clients costs each daemon only one request at a time.
struct Page {
    find_links: FindLinks,
    make: fn(&[Target]) -> Result<String, Failure>,
    /// The latest contents, and when they were finished. The lock is held while new ones are made.
    latest: Arc<Mutex<Option<(Instant, Contents)>>>,
}

impl Page {
    fn new(find_links: FindLinks, make: fn(&[Target]) -> Result<String, Failure>) -> Self {
        Self { find_links, make, latest: Arc::default() }
    }

    async fn get(&self) -> Contents {
        let requested = Instant::now();
        let mut latest = Arc::clone(&self.latest).lock_owned().await;
        if let Some((_, contents)) = latest.as_ref().filter(|(finished, _)| *finished > requested) {
            return contents.clone();
        }
        // The thread owns the lock, so its result is shared even if this client is disconnected.
        let (find_links, make) = (Arc::clone(&self.find_links), self.make);
        let thread = tokio::task::spawn_blocking(move || {
            let contents = match find_links().and_then(|links| make(&links)) {
                Ok(text) => (StatusCode::OK, text.into()),
                Err(failure) => unavailable(&failure.message),
            };
            *latest = Some((Instant::now(), contents.clone()));
            contents
        });
        thread.await.unwrap_or_else(|error| unavailable(&error.to_string()))
    }
}

fn unavailable(why: &str) -> Contents {
    (StatusCode::SERVICE_UNAVAILABLE, format!("{}\n", printable::line(why)).into())
}
