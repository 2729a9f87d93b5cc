//! Programs written against 0.2.0, and files that it wrote. The proxy's tests accept `belay.toml`.

mod edges;
mod layers;
mod stored;
