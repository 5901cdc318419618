//! How a client asked, as the log and the metrics name it.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Http,
    Connect,
    Socks4,
    Socks5,
    Transparent,
}

impl Protocol {
    pub(super) const ALL: [Self; 5] =
        [Self::Http, Self::Connect, Self::Socks4, Self::Socks5, Self::Transparent];

    pub fn word(self) -> &'static str {
        match self {
            Self::Http => "http",
            Self::Connect => "connect",
            Self::Socks4 => "socks4",
            Self::Socks5 => "socks5",
            Self::Transparent => "transparent",
        }
    }
}
