//! The far end. As an upstream proxy it accepts a CONNECT and then plays the origin itself,
//! which leaves more of the core to the proxy under measurement.

use std::net::Ipv4Addr;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpSocket;
use tokio_rustls::TlsAcceptor;

use crate::rig::Result;
use crate::rig::handshake::{ESTABLISHED, REMOTE_NAME, Stream, read_head};
use crate::rig::payload::{CHUNK, Payload};

/// As a stream's first byte, asks for all of the stream back, this byte included.
pub const ECHO: u8 = b'e';
/// Asks for the next [`BLOCK_SIZE`] bytes of payload 0.
pub const BLOCK: u8 = b'b';
pub const BLOCK_SIZE: usize = 16 << 20;
/// `GET /N` is answered with this much of payload N.
pub const PAGE_SIZE: usize = 1024;

/// How the proxy reaches the far end.
#[derive(Clone, Copy, PartialEq)]
pub enum Way {
    Direct,
    Upstream,
    TlsUpstream,
}

/// Serves on `port` for as long as the current runtime lives.
pub fn spawn(port: u16, way: Way, tls: TlsAcceptor) -> Result {
    let socket = TcpSocket::new_v4()?;
    socket.set_nodelay(true)?;
    socket.bind((Ipv4Addr::LOCALHOST, port).into())?;
    let listener = socket.listen(4096)?;
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            // Whatever goes wrong here, the client sees it and reports it.
            match way {
                Way::Direct => tokio::spawn(serve(stream)),
                Way::Upstream => tokio::spawn(tunnel(stream)),
                Way::TlsUpstream => {
                    let handshake = tls.accept(stream);
                    tokio::spawn(async { tunnel(handshake.await?).await })
                }
            };
        }
    });
    Ok(())
}

async fn tunnel(mut stream: impl Stream) -> Result {
    if !read_head(&mut stream).await?.starts_with(&format!("CONNECT {REMOTE_NAME}:")) {
        return Err("not a CONNECT to the origin".into());
    }
    stream.write_all(ESTABLISHED).await?;
    serve(stream).await
}

async fn serve(stream: impl Stream) -> Result {
    let mut stream = BufReader::new(stream);
    let mut payload = Payload::new(0);
    loop {
        match stream.fill_buf().await?.first() {
            None => return Ok(stream.shutdown().await?),
            Some(&ECHO) => return echo(stream).await,
            Some(&BLOCK) => {
                stream.read_u8().await?;
                for _ in 0..BLOCK_SIZE / CHUNK {
                    stream.write_all(payload.take(CHUNK)).await?;
                }
                stream.flush().await?;
            }
            Some(_) => page(&mut stream).await?,
        }
    }
}

async fn echo(mut stream: BufReader<impl Stream>) -> Result {
    loop {
        let bytes = stream.fill_buf().await?.to_vec();
        if bytes.is_empty() {
            return Ok(stream.shutdown().await?);
        }
        stream.consume(bytes.len());
        stream.write_all(&bytes).await?;
        stream.flush().await?;
    }
}

async fn page(stream: &mut impl Stream) -> Result {
    let request = read_head(stream).await?;
    let name = request.split(' ').nth(1).and_then(|target| target.rsplit('/').next());
    let body = Payload::new(name.ok_or("no target")?.parse()?).take(PAGE_SIZE);
    let head = format!(
        "HTTP/1.1 200 OK\r\nDate: Thu, 01 Jan 2026 00:00:00 GMT\r\n\
         Content-Type: application/octet-stream\r\nContent-Length: {PAGE_SIZE}\r\n\r\n"
    );
    Ok(stream.write_all(&[head.as_bytes(), body].concat()).await?)
}
