//! The name servers of `resolv.conf`, to which the DNS listener passes its clients' queries.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs as _};
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt as _};
use hickory_proto::op::{Message, ResponseCode};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::exchange::exchange;

const PORT: u16 = 53;
/// The next server is asked too once the last has been silent for this long.
const HEAD_START: Duration = Duration::from_millis(500);

/// The servers that `resolv_conf` names or, as for the C library, else this host.
pub fn name_servers(resolv_conf: &str) -> Vec<SocketAddr> {
    let server = |line: &str| {
        let word = line.strip_prefix("nameserver")?.split_whitespace().next()?;
        // Only the C library reads the interface in `fe80::1%eth0`. It must not be given a name.
        word.split('%').next()?.parse::<IpAddr>().ok()?;
        (word, PORT).to_socket_addrs().ok()?.next()
    };
    let servers: Vec<_> = resolv_conf.lines().filter_map(server).collect();
    if servers.is_empty() { vec![(Ipv4Addr::LOCALHOST, PORT).into()] } else { servers }
}

/// Gives the first response that is no failure, or else the last that is one. A server that
/// `is_own` is left out. The caller bounds the time.
pub async fn ask_host_servers(
    query: &Message,
    is_own: impl Fn(SocketAddr) -> bool,
) -> Option<Message> {
    let read = || name_servers(&std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default());
    let mut servers = spawn_blocking(read).await.ok()?;
    servers.retain(|&server| !is_own(server));
    let mut waiting = servers.into_iter();
    let (mut asked, mut failure) = (FuturesUnordered::new(), None);
    loop {
        asked.extend(waiting.next().map(|server| exchange(server, query)));
        match timeout(HEAD_START, asked.next()).await {
            Ok(Some(Ok(response))) => match response.metadata.response_code {
                ResponseCode::NoError | ResponseCode::NXDomain => return Some(response),
                _ => failure = Some(response),
            },
            Ok(None) => return failure,
            Ok(Some(Err(_))) | Err(_) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn servers_are_read_as_the_c_library_reads_them() {
        let read = |text| name_servers(text).iter().map(ToString::to_string).collect::<Vec<_>>();
        let conf = "#nameserver 10.0.0.1\nnameserver\t10.0.0.2 # ours\nnameserver dns\nnameserver fe80::1%lo";
        assert_eq!(read(conf), ["10.0.0.2:53", "[fe80::1%1]:53"]);
        assert_eq!(read("search example.com"), ["127.0.0.1:53"]);
    }
}
