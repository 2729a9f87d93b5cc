//! Programs written against 0.1.0, and a checkpoint that it wrote. The proxy's tests accept
//! `belay.toml`.

mod checkpoint;
mod edges;
mod layers;
