"""The Go SDK v2, inside one long-lived rclone. See ../matrix.py."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from support import net
from support.wait import eventually

address = net.free_address()
bucket = f":s3,provider=Other,env_auth,endpoint='{os.environ['AWS_ENDPOINT_URL']}':sandbox"
command = ["rclone", "rcd", "--rc-no-auth", "--rc-addr", address, "--ignore-times"]
with tempfile.TemporaryDirectory() as folder, subprocess.Popen(command) as rclone:
    eventually(lambda: net.status_of(f"http://{address}/"))
    copy = {"srcFs": bucket, "srcRemote": "whoami", "dstFs": folder, "dstRemote": "arn"}
    for _ in sys.stdin:
        url = f"http://{address}/operations/copyfile"
        answer = net.request("POST", url, body=copy, timeout=120)
        if answer.status == 200:
            print(Path(folder, "arn").read_text(), flush=True)
        else:
            print("error:", *answer.json["error"].split(), flush=True)
    rclone.terminate()
