//! The two transports on which clients are served.

mod over_http;
mod over_stdio;
