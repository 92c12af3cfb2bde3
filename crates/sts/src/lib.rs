//! Trades a web identity token for credentials at STS.
