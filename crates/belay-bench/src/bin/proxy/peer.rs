//! Just enough HTTP for a client and a backend, so that neither adds much to what is measured.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};

use anyhow::ensure;

pub(crate) struct Peer(BufReader<TcpStream>);

impl Peer {
    pub(crate) fn new(socket: TcpStream) -> io::Result<Self> {
        socket.set_nodelay(true)?;
        Ok(Self(BufReader::with_capacity(1 << 16, socket)))
    }

    pub(crate) fn to(address: SocketAddr) -> io::Result<Self> {
        Self::new(TcpStream::connect(address)?)
    }

    pub(crate) fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.get_mut().write_all(bytes)
    }

    pub(crate) fn write_chunk(&mut self, text: &str) -> io::Result<()> {
        self.write(format!("{:x}\r\n{text}\r\n", text.len()).as_bytes())
    }

    /// Sends a request, and returns the status once the whole response has come.
    pub(crate) fn ask(&mut self, request: &[u8]) -> anyhow::Result<u16> {
        self.write(request)?;
        Ok(self.read()?.get(9..12).unwrap_or_default().parse()?)
    }

    /// Reads a message, and returns its head in lower case.
    pub(crate) fn read(&mut self) -> anyhow::Result<String> {
        let head = self.read_head()?;
        if let Some(length) = head.lines().find_map(|line| line.strip_prefix("content-length: ")) {
            self.skip(length.parse()?)?;
        }
        while head.contains("transfer-encoding: chunked") {
            let mut size = String::new();
            self.0.read_line(&mut size)?;
            let size = u64::from_str_radix(size.trim(), 16)?;
            self.skip(size + 2)?;
            if size == 0 {
                break;
            }
        }
        Ok(head)
    }

    pub(crate) fn read_head(&mut self) -> anyhow::Result<String> {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            ensure!(self.0.read_line(&mut head)? > 0, "the connection closed");
        }
        Ok(head.to_lowercase())
    }

    fn skip(&mut self, bytes: u64) -> anyhow::Result<()> {
        ensure!(
            io::copy(&mut self.0.by_ref().take(bytes), &mut io::sink())? == bytes,
            "it was cut"
        );
        Ok(())
    }
}
