"""S3 servers on loopback, for the tests and the benchmarks."""

import logging
import os
import socket
import subprocess
import threading
import time
import urllib.request
from contextlib import contextmanager

BUCKET = "pagestore-tests"
AWS_SETTINGS = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testingtesting",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}
_START_SECONDS = 60


def isolate_from_aws():
    """Replace the caller's AWS settings with dummies, and an endpoint on loopback where nothing listens."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(AWS_SETTINGS, AWS_ENDPOINT_URL=f"http://127.0.0.1:{free_port()}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def s3_client(endpoint, **options):
    import boto3

    return boto3.session.Session().client("s3", endpoint_url=endpoint, **options)


@contextmanager
def moto_server(refusal=lambda environ: None):
    """Yield the endpoint of a moto server that has `BUCKET`. `refusal` may give an error code for a request."""
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    application, lock = create_backend_app("s3"), threading.Lock()

    def one_at_a_time(environ, start_response):
        if code := refusal(environ):
            start_response("400 Bad Request", [("Content-Type", "application/xml")])
            return [f"<Error><Code>{code}</Code></Error>".encode()]
        # moto's conditional PUT is not atomic across threads.
        with lock:
            return list(application(environ, start_response))

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, one_at_a_time, threaded=True)
    thread = threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True)
    thread.start()
    try:
        endpoint = f"http://127.0.0.1:{server.port}"
        s3_client(endpoint).create_bucket(Bucket=BUCKET)
        yield endpoint
    finally:
        server.shutdown()
        thread.join()


@contextmanager
def minio_server(folder):
    """Yield the endpoint of a MinIO server that keeps its data in `folder` and has `BUCKET`."""
    address = f"127.0.0.1:{free_port()}"
    settings = {
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
        "MINIO_ROOT_USER": AWS_SETTINGS["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": AWS_SETTINGS["AWS_SECRET_ACCESS_KEY"],
    }
    command = ["minio", "server", "--quiet", "--address", address, "--certs-dir", f"{folder}/certs", f"{folder}/data"]
    server = subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL)
    try:
        endpoint = f"http://{address}"
        _wait_until_ready(server, endpoint)
        s3_client(endpoint).create_bucket(Bucket=BUCKET)
        yield endpoint
    finally:
        server.kill()
        server.wait()


def _wait_until_ready(server, endpoint):
    deadline = time.monotonic() + _START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        try:
            urllib.request.urlopen(f"{endpoint}/minio/health/cluster", timeout=5).close()
            return
        except OSError:
            time.sleep(0.05)
    raise RuntimeError(f"MinIO did not start at {endpoint}")
