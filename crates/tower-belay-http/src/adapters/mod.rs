//! Lets other crates' clients send through a protected one.

#[cfg(feature = "async-openai")]
mod async_openai;
#[cfg(feature = "reqwest-middleware")]
mod middleware;
#[cfg(feature = "rig")]
mod rig;

#[cfg(feature = "async-openai")]
pub use self::async_openai::OpenAiService;
#[cfg(feature = "reqwest-middleware")]
pub use self::middleware::ReqwestMiddleware;
