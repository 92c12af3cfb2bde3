"""The AWS Common Runtime's own chain and signer. See ../matrix.py."""

import os
import sys
import urllib.request

from awscrt import auth, http

endpoint = os.environ["AWS_ENDPOINT_URL"]
provider = auth.AwsCredentialsProvider.new_default_chain()


def who_am_i() -> str:
    # Signing reports only that it had no credentials; this gives the chain's own error.
    provider.get_credentials().result()
    config = auth.AwsSigningConfig(
        algorithm=auth.AwsSigningAlgorithm.V4,
        signature_type=auth.AwsSignatureType.HTTP_REQUEST_HEADERS,
        credentials_provider=provider,
        region=os.environ["AWS_REGION"],
        service="s3",
    )
    host = http.HttpHeaders([("Host", endpoint.removeprefix("http://"))])
    signed = auth.aws_sign_request(
        http.HttpRequest("GET", "/sandbox/whoami", host), config
    ).result()
    request = urllib.request.Request(endpoint + signed.path, headers=dict(signed.headers))
    with urllib.request.urlopen(request) as answer:
        return str(answer.read().decode())


for _ in sys.stdin:
    try:
        print(who_am_i(), flush=True)
    except Exception as error:
        print("error:", *str(error).split(), flush=True)
