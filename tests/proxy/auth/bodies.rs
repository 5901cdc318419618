//! A challenge never costs a request its body.

use super::*;

const LARGE: usize = 3 << 20;

#[derive(Clone, Copy, Debug)]
enum Upload {
    Counted(usize),
    Chunked(usize),
    Expected(usize),
}

impl Upload {
    const ALL: [Self; 7] = [
        Self::Counted(0),
        Self::Counted(50_000),
        Self::Counted(LARGE),
        Self::Chunked(10),
        Self::Chunked(LARGE),
        Self::Expected(10),
        Self::Expected(LARGE),
    ];

    fn body(self) -> Vec<u8> {
        let (Self::Counted(size) | Self::Chunked(size) | Self::Expected(size)) = self;
        noise(size)
    }

    fn post(self, proxy: &Proxy) -> Reply {
        let (mut client, body) = (proxy.dial(), self.body());
        match self {
            Self::Counted(_) => return client.post(PAGE, body),
            Self::Chunked(_) => {
                client.send_head("POST", PAGE, &["Transfer-Encoding: chunked"]);
                body.chunks(30_000).chain([&[][..]]).all(|chunk| client.send_chunk(chunk));
            }
            Self::Expected(size) => {
                let length = format!("Content-Length: {size}");
                client.send_head("POST", PAGE, &[&length, "Expect: 100-continue"]);
                assert_eq!(client.reply_head().status, 100);
                client.send(body);
            }
        }
        client.reply()
    }

    #[track_caller]
    fn assert_arrives_once(self, proxy: &Proxy, corp: &Corp) {
        let reply = self.post(proxy);
        assert_eq!(reply.status, 200, "{self:?}: {}", reply.line);
        let mut delivered = std::mem::take(&mut corp.state().delivered);
        delivered.retain(|(method, _)| method != "GET");
        assert!(delivered == [("POST".into(), self.body())], "{self:?}");
    }
}

#[test]
fn body_arrives_whole_and_once_when_first_challenged_and_when_challenged_again() {
    for scheme in ["NTLM", "MD5", "Basic"] {
        for closes in [None, Some(false)] {
            let corp = Corp::offering(&[scheme]);
            corp.state().closes = closes;
            for upload in Upload::ALL {
                println!("{scheme}, closing: {closes:?}");
                let proxy = through(&corp, ANN);
                upload.assert_arrives_once(&proxy, &corp);
                corp.state().era += 1;
                upload.assert_arrives_once(&proxy, &corp);
            }
        }
    }
}

#[test]
fn site_that_needs_no_login_gets_no_empty_copy_of_an_upload() {
    for pin in ["auto", "ntlm"] {
        let corp = Corp::offering(&["NTLM"]);
        corp.state().exempt = Some(|_| true);
        let proxy = through(&corp, &format!("{ANN}\nauth = '{pin}'"));
        for upload in Upload::ALL {
            upload.assert_arrives_once(&proxy, &corp);
        }
    }
}

#[test]
fn upload_that_cannot_be_repeated_fails_aloud_and_works_the_next_time() {
    for scheme in ["NTLM", "MD5", "Basic"] {
        let corp = Corp::offering(&[scheme]);
        corp.state().exempt = Some(|request| request.method == "GET");
        let proxy = through(&corp, ANN);

        Upload::Counted(LARGE).post(&proxy).assert_failure(502, &["body", "again"]);

        for upload in Upload::ALL {
            upload.assert_arrives_once(&proxy, &corp);
        }
    }
}

#[test]
fn upload_with_remembered_basic_needs_no_question_first() {
    let corp = Corp::offering(&["Basic"]);
    let proxy = through(&corp, ANN);
    proxy.tunnel(OUTSIDE);

    Upload::Chunked(LARGE).assert_arrives_once(&proxy, &corp);

    assert_eq!(corp.schemes(), ["-", "Basic", "Basic"]);
}
