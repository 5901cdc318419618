//! A failure as an HTTP response.

use std::time::Duration;

use crate::failure::{Cause, Failure};
use crate::net::Stream;
use crate::telemetry::Record;

/// How long a client that will be refused gets to say what it speaks, and to take its answer.
pub const REFUSAL_TIMEOUT: Duration = Duration::from_secs(2);

/// Tells the client, writes the record, and closes the connection.
pub async fn send(stream: Stream, mut record: Record, failure: Failure) {
    let response = response(&failure);
    record.conclude(Err(failure));
    drop(record);
    Box::pin(stream.refuse(response.as_bytes(), REFUSAL_TIMEOUT)).await;
}

/// The reason phrase carries the cause, as it is all that Go clients print.
fn response(failure: &Failure) -> String {
    let text = format!("firsthop: {failure}");
    let details = failure.to_string().replace('\\', r"\\").replace('"', r#"\""#);
    let (received, challenge) = match failure.cause {
        Cause::Denied(status) => (format!("; received-status={}", status.as_str()), ""),
        Cause::Unauthenticated => {
            (String::new(), "Proxy-Authenticate: Basic realm=\"firsthop\"\r\n")
        }
        _ => (String::new(), ""),
    };
    format!(
        "HTTP/1.1 {status} {text}\r\n\
         Proxy-Status: firsthop; error={error}{received}; details=\"{details}\"\r\n\
         {challenge}\
         Content-Type: text/plain; charset=utf-8\r\n\
         X-Content-Type-Options: nosniff\r\n\
         Content-Length: {length}\r\n\
         Connection: close\r\n\
         \r\n\
         {text}\n",
        status = failure.status().as_str(),
        error = failure.proxy_error(),
        length = text.len() + 1,
    )
}
