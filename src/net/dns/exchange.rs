//! One query to one name server: over UDP, and again over TCP if the answer did not fit.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use hickory_proto::op::{Message, MessageType};
use tokio::io::{AsyncRead, AsyncReadExt as _, AsyncWrite, AsyncWriteExt as _};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;

const RESEND_AFTER: Duration = Duration::from_millis(400);

/// Gives the response of `server` to `query`, whatever its code. The caller bounds the time.
///
/// The query travels under a random id and from a port of its own, so that the response is hard to
/// forge. The response has the caller's id again.
pub async fn exchange(server: SocketAddr, query: &Message) -> io::Result<Message> {
    let mut sent = query.clone();
    sent.metadata.id = u16::from_ne_bytes(crate::sys::random()?);
    let bytes = sent.to_vec().map_err(io::Error::other)?;
    let mut response = over_udp(server, &sent, &bytes).await?;
    if response.metadata.truncation {
        response = over_tcp(server, &sent, &bytes).await?;
    }
    response.metadata.id = query.metadata.id;
    Ok(response)
}

async fn over_udp(server: SocketAddr, query: &Message, bytes: &[u8]) -> io::Result<Message> {
    let any: IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(server).await?;
    let mut buffer = vec![0; query.max_payload().into()];
    loop {
        socket.send(bytes).await?;
        let receive = async {
            loop {
                let length = socket.recv(&mut buffer).await?;
                if let Some(response) = response_to(query, &buffer[..length]) {
                    return Ok(response);
                }
            }
        };
        if let Ok(response) = timeout(RESEND_AFTER, receive).await {
            return response;
        }
    }
}

async fn over_tcp(server: SocketAddr, query: &Message, bytes: &[u8]) -> io::Result<Message> {
    let mut stream = TcpStream::connect(server).await?;
    write_framed(&mut stream, bytes).await?;
    let buffer = read_framed(&mut stream).await?;
    response_to(query, &buffer).ok_or_else(|| io::ErrorKind::InvalidData.into())
}

/// Reads a message as TCP carries it, after its length.
pub async fn read_framed(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

pub async fn write_framed(
    stream: &mut (impl AsyncWrite + Unpin),
    message: &[u8],
) -> io::Result<()> {
    let length = u16::try_from(message.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), message].concat()).await
}

fn response_to(query: &Message, bytes: &[u8]) -> Option<Message> {
    Message::from_vec(bytes).ok().filter(|it| {
        it.metadata.message_type == MessageType::Response
            && it.metadata.id == query.metadata.id
            && it.queries == query.queries
    })
}

#[cfg(test)]
mod tests {
    use hickory_proto::op::{OpCode, Query, ResponseCode};
    use hickory_proto::rr::{Name, RecordType};

    use super::*;

    #[tokio::test]
    async fn a_lost_query_is_sent_again_and_only_its_own_response_counts() {
        let server = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        let mut query = Message::new(7, MessageType::Query, OpCode::Query);
        query.add_query(Query::query(Name::from_ascii("a.example.").unwrap(), RecordType::A));
        let serve = async {
            let mut buffer = [0; 512];
            let _lost = server.recv_from(&mut buffer).await.unwrap();
            let (length, client) = server.recv_from(&mut buffer).await.unwrap();
            let echo = Message::from_vec(&buffer[..length]).unwrap();
            let [mut other_id, mut other_name, mut own] =
                [(); 3].map(|()| echo.clone().into_response());
            other_id.metadata.id ^= 1;
            other_name.queries[0].name = Name::root();
            own.metadata.response_code = ResponseCode::NXDomain;
            server.send_to(b"noise", client).await.unwrap();
            for message in [echo, other_id, other_name, own] {
                server.send_to(&message.to_vec().unwrap(), client).await.unwrap();
            }
        };

        let (response, ()) = tokio::join!(exchange(server.local_addr().unwrap(), &query), serve);

        let response = response.unwrap().metadata;
        assert_eq!((response.id, response.response_code), (7, ResponseCode::NXDomain));
    }
}
