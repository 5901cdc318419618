//! Asks the running daemon.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response, header};
use http_body_util::BodyExt as _;
use hyper_util::rt::TokioIo;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};

use crate::config::Admin;

const TIMEOUT: Duration = Duration::from_secs(8);

pub async fn json<T: DeserializeOwned>(admin: &Admin, path: &str) -> io::Result<T> {
    let response = get(admin, path).await?;
    if !response.status().is_success() {
        return Err(io::Error::other(format!("it answered {}", response.status())));
    }
    Ok(serde_json::from_slice(response.body())?)
}

pub async fn get(admin: &Admin, path: &str) -> io::Result<Response<Bytes>> {
    let asked = async {
        match admin {
            Admin::Tcp(address) => exchange(TcpStream::connect(address).await?, path).await,
            Admin::Unix(socket) => exchange(UnixStream::connect(socket).await?, path).await,
        }
    };
    tokio::time::timeout(TIMEOUT, asked).await?
}

async fn exchange(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    path: &str,
) -> io::Result<Response<Bytes>> {
    let request = Request::get(path).header(header::HOST, "localhost").body(String::new());
    let request = request.map_err(io::Error::other)?;
    let asked = async {
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        let (head, body) = sender.send_request(request).await?.into_parts();
        hyper::Result::Ok(Response::from_parts(head, body.collect().await?.to_bytes()))
    };
    asked.await.map_err(io::Error::other)
}
