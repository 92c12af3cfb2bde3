//! Trades a web identity token for credentials at STS.
//!
//! [`Sts`] makes the one call, and [`StsError`] says what its failure means for a cache. The
//! JSON forms of [`Credentials`] and of the broker's exchange are here too, since both ends
//! of each need them.

mod client;
mod credentials;
mod error;
mod exchange;
mod response_limit;

pub use client::{AssumeRequest, Sts, StsArgs};
pub use credentials::{BadAnswer, Credentials};
pub use error::{Failure, StsError};
pub use exchange::{EXCHANGE_PATH, ExchangeRequest, Issued};
