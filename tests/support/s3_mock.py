"""As much of S3 as Arrow uses, on loopback, with one bucket that is called `bucket`."""

import io
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape, unescape

_DATE = "2020-01-01T00:00:00Z"


class S3(ThreadingHTTPServer):
    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.objects, self.parts = {}, {}
        self.statuses = []  # What it answers next, whatever it is asked.
        self.only_prefix = None  # As in a policy. It then denies questions about the bucket too.
        self.region = "us-east-1"
        self.missing = b""  # The body of the answer for a key that does not exist.
        self.before_put = self.after_put = self.after_head = lambda key: None


@contextmanager
def serving():
    with S3() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def _serve(self):
        address = urlsplit(self.path)
        bucket, _, key = unquote(address.path[1:]).partition("/")
        query = dict(parse_qsl(address.query, keep_blank_values=True))
        status, body, headers = self._answer(bucket, key, query, self._body())
        self.send_response(status)
        for name, value in ({"Content-Length": len(body), "ETag": '"0"'} | headers).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_GET = do_PUT = do_POST = do_DELETE = _serve

    def _body(self):
        if "chunked" in self.headers.get("Transfer-Encoding", ""):
            body = _unchunked(self.rfile)
        else:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if "aws-chunked" in self.headers.get("Content-Encoding", ""):
            return _unchunked(io.BytesIO(body))
        return body

    def _answer(self, bucket, key, query, body):
        s3, method = self.server, self.command
        if s3.statuses:
            return s3.statuses.pop(0), b"", {}
        if bucket != "bucket":
            return 404, b"", {}
        if f"/{s3.region}/s3/" not in self.headers["Authorization"]:
            return 400, b"", {"x-amz-bucket-region": s3.region}
        if "delete" in query:
            for name in re.findall("<Key>(.*?)</Key>", body.decode()):
                s3.objects.pop(unescape(name), None)
            return 200, b"<DeleteResult/>", {}
        if not (key or query.get("prefix", "")).startswith(s3.only_prefix or ""):
            return 403, b"<Error><Code>AccessDenied</Code></Error>", {}
        if not key:
            return 200, _listing(s3.objects, query), {}
        if "uploads" in query:
            s3.parts[upload := str(len(s3.parts))] = {}
            return 200, f"<Result><UploadId>{upload}</UploadId></Result>".encode(), {}
        if "partNumber" in query:
            s3.parts[query["uploadId"]][int(query["partNumber"])] = body
        elif method == "POST":
            s3.objects[key] = b"".join(v for _, v in sorted(s3.parts[query["uploadId"]].items()))
            return 200, b"<CompleteMultipartUploadResult><Key/></CompleteMultipartUploadResult>", {}
        elif method == "PUT":
            s3.before_put(key)
            s3.objects[key] = body
            s3.after_put(key)
        elif method == "DELETE":
            s3.objects.pop(key, None)
        elif (content := s3.objects.get(key)) is None:
            return 404, s3.missing, {}
        else:
            if method == "HEAD":
                s3.after_head(key)
            first, last = re.findall(r"\d+", self.headers.get("Range", "")) or (0, 2**60)
            return 200, content[int(first) : int(last) + 1], {}
        return 200, b"", {}


def _unchunked(stream):
    body = b""
    while size := int(stream.readline().split(b";")[0], 16):
        body += stream.read(size + 2)[:-2]
    while stream.readline().strip():
        pass
    return body


def _listing(objects, query):
    prefix, entries = query.get("prefix", ""), {}
    for key, content in sorted(objects.copy().items()):
        folder, slash, _ = key.removeprefix(prefix).partition("/")
        if not key.startswith(prefix):
            continue
        if slash and query.get("delimiter"):
            name = escape(f"{prefix}{folder}/")
            entries[name] = f"<CommonPrefixes><Prefix>{name}</Prefix></CommonPrefixes>"
        else:
            facts = f"<Size>{len(content)}</Size><LastModified>{_DATE}</LastModified>"
            entries[key] = f"<Contents><Key>{escape(key)}</Key>{facts}</Contents>"
    count = f"<KeyCount>{len(entries)}</KeyCount>"
    return f"<ListBucketResult>{count}{''.join(entries.values())}</ListBucketResult>".encode()
