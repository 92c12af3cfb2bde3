"""Runs in a pod: fetches every 10 ms, on a new connection, with no retry.

It prints a line for each failure and each new access key, and a count every 50 fetches.
"""

import http.client
import itertools
import json
import os
import time
from pathlib import Path
from urllib.parse import urlsplit


def fetch() -> str:
    uri = urlsplit(os.environ["AWS_CONTAINER_CREDENTIALS_FULL_URI"])
    token = Path(os.environ["AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"]).read_text()
    connection = http.client.HTTPConnection(uri.netloc, timeout=30)
    try:
        connection.request("GET", uri.path, headers={"Authorization": token})
        answer = connection.getresponse()
        if answer.status != 200:
            raise http.client.HTTPException(answer.status, answer.read())
        return str(json.load(answer)["AccessKeyId"])
    finally:
        connection.close()


seen = set()
for count in itertools.count(1):
    try:
        if (key := fetch()) not in seen:
            seen.add(key)
            print("key", key, flush=True)
    except (OSError, http.client.HTTPException) as error:
        print("failure", time.strftime("%T"), repr(error), flush=True)
    if count % 50 == 0:
        print("fetched", count, flush=True)
    time.sleep(0.01)
