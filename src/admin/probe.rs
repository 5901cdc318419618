//! Checks from outside that a listener is being served.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::time::Duration;

use tokio::io::AsyncWriteExt as _;
use tokio::time::timeout;

use crate::net::{Socket, Stream};

pub const CHECK_TIMEOUT: Duration = Duration::from_secs(5);

/// Connects and closes without sending anything, which the daemon neither logs nor counts.
///
/// The kernel accepts connections for a hung process too, so this waits for the daemon's own close.
pub async fn check_listener(listener: SocketAddr, limit: Duration) -> io::Result<()> {
    let checked = timeout(limit, async {
        let mut stream = Stream::from(Socket::connect(listener).await?);
        stream.shutdown().await?;
        stream.fill().await.map(drop)
    });
    checked.await?
}

/// Whether a check's `error` proves the listener dead. Having no descriptor left for the check
/// does not, and is no reason to have every tunnel cut by a restart.
pub fn proves_dead(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::ConnectionRefused | ErrorKind::TimedOut)
}
