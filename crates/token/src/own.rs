//! A process's own token.

use jiff::SignedDuration;

use crate::{Claims, TokenError, Unverified};

impl Unverified<'_> {
    /// The claims of a token that the kubelet mounted for this very process, expired or not.
    /// Nothing is verified, so the result is no [`Verified`](crate::Verified).
    pub fn own_claims(&self) -> Result<Claims, TokenError> {
        let expires_at = self.expires_at();
        let still_valid = expires_at.checked_sub(SignedDuration::from_secs(1));
        let claims = self.check_claims(self.audiences(), still_valid.unwrap_or(expires_at))?;
        claims.bound_pod()?;
        Ok(Claims::clone(&claims))
    }
}
