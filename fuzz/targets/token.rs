//! Tokens and key sets. An input is three lines: a key set, a JWT's header and its claims.

#![no_main]

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jiff::Timestamp;
use libfuzzer_sys::fuzz_target;
use podcred_model::Token;
use podcred_token::{Expected, KeySet, Review, Unverified};

fuzz_target!(|text: &str| {
    let _ = Unverified::parse(&Token::new(text));

    let mut lines = text.splitn(3, '\n');
    let [keys, header, claims] = std::array::from_fn(|_| lines.next().unwrap_or_default());
    let keys = KeySet::parse(keys.as_bytes()).unwrap_or_default();
    let parts = [header.as_bytes(), claims.as_bytes(), &[7; 64]];
    let token = Token::new(parts.map(|part| URL_SAFE_NO_PAD.encode(part)).join("."));
    let Ok(token) = Unverified::parse(&token) else {
        return;
    };

    let now = Timestamp::from_second(1_800_000_000).unwrap();
    let audiences = &["podcred".to_owned()];
    let expected = Expected {
        issuers: &[token.issuer().to_owned()],
        audiences,
    };
    assert!(
        keys.verify(&token, &expected, now).is_err(),
        "nobody signed it"
    );

    // A review stands in for the signature, which lets the fuzzer reach the claims' checks.
    let review = Review {
        username: "system:serviceaccount:payments:api",
        audiences,
    };
    if let Ok(verified) = token.reviewed(&review, audiences, now) {
        assert_eq!(verified.namespace, "payments");
        assert_eq!(verified.service_account.name, "api");
        assert!(verified.expires_at > now && verified.audiences.contains(&audiences[0]));
    }
});
