//! The two transports on which clients are served.

mod events;
mod over_http;
mod over_stdio;
