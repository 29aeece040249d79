"""A folder as an S3 bucket on the loopback address, with only the requests that Triton makes to read one."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

# Without these, the AWS SDK would look for a region and credentials elsewhere.
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, folder = urlsplit(self.path), self.server.folder
        objects = {str(path.relative_to(folder)): path for path in sorted(folder.rglob("*")) if path.is_file()}
        if key := url.path.removeprefix("/bucket").strip("/"):
            found, body = objects.get(key), objects[key].read_bytes() if key in objects else b""
        else:
            prefix = parse_qs(url.query).get("prefix", [""])[0]
            listed = "".join(f"<Contents><Key>{key}</Key></Contents>" for key in objects if key.startswith(prefix))
            found, body = folder, f"<ListBucketResult>{listed}</ListBucketResult>".encode()
        self.send_response(200 if found else 404)
        if found:
            self.send_header("Last-Modified", self.date_time_string(found.stat().st_mtime))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def bucket_of(folder):
    """Yields the bucket's URL, as Triton spells one."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.folder = folder
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"s3://http://127.0.0.1:{server.server_port}/bucket"
        finally:
            server.shutdown()
