"""A stand-in for Cloud Storage's JSON API, on loopback. It has objects and generations, and no rename or append."""

import base64
import email
import hashlib
import http.server
import itertools
import json
import re
import threading
import urllib.parse

_ROUTE = re.compile(r"(?:/download|/upload)?/storage/v1/b/([^/]+)(/o)?(?:/(.+))?/?")


class Bucket(http.server.ThreadingHTTPServer):
    """Serves gs://bucket. `downloads` holds the name and length of each read.

    `refusal` may be set to a function of the method and the URL, which returns the status to fail with, if any.
    """

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects, self.uploads, self.downloads, self.unknown = {}, {}, [], []
        self.generations, self.lock = itertools.count(1), threading.Lock()
        self.refusal = None
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def environment(self, empty_folder):
        """Points every client here, and keeps each from looking for credentials or a metadata server."""
        return {
            "STORAGE_EMULATOR_HOST": self.url,
            "TENSORSTORE_GCS_HTTP_URL": self.url,
            "TENSORSTORE_GCS_HTTP_VERSION": "1.1",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "GOOGLE_APPLICATION_CREDENTIALS": str(empty_folder / "missing.json"),
            "FSSPEC_GCS": '{"token": "anon"}',
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "NO_GCE_CHECK": "true",
            **dict.fromkeys(("GCE_METADATA_ROOT", "GCE_METADATA_HOST"), self.url.removeprefix("http://")),
        }

    def handle_error(self, request, client_address):
        """Clients are killed on purpose."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def serve(self):
        url = urllib.parse.urlsplit(self.path)
        self.query = dict(urllib.parse.parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            status, content, headers = self.answer(_ROUTE.fullmatch(url.path), body)
        content = json.dumps(content).encode() if isinstance(content, dict) else content
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def answer(self, route, body):
        name = urllib.parse.unquote(route[3] or "") if route else ""
        if self.server.refusal and (status := self.server.refusal(self.command, urllib.parse.unquote(self.path))):
            return self.error(status)
        if route and route[1] != "bucket":
            return self.error(404)
        if route and self.path.startswith("/upload"):
            return self.upload(body)
        source, is_copy, destination = name.partition("/rewriteTo/b/bucket/o/")
        if is_copy and self.command == "POST":
            self.server.objects[destination] = self.server.objects[source][0], next(self.server.generations)
            return 200, {"done": True, "resource": self.describe(destination)}, {}
        if not route or self.command not in ("GET", "DELETE"):
            self.server.unknown.append(f"{self.command} {self.path}")
            return self.error(400)
        if not name:
            return 200, self.listing() if route[2] else {"kind": "storage#bucket", "name": "bucket"}, {}
        if name not in self.server.objects:
            return self.error(404)
        if refusal := self.precondition(name):
            return refusal
        if self.command == "DELETE":
            del self.server.objects[name]
            return 204, b"", {}
        return self.download(name) if self.query.get("alt") == "media" else (200, self.describe(name), {})

    def error(self, status):
        return status, {"error": {"code": status, "message": self.responses[status][0]}}, {}

    def precondition(self, name):
        generation = str(self.server.objects.get(name, (b"", 0))[1])
        if self.query.get("ifGenerationMatch", generation) != generation:
            return self.error(412)
        return (304, b"", {}) if self.query.get("ifGenerationNotMatch") == generation else None

    def describe(self, name):
        content, generation = self.server.objects[name]
        return {
            **{"kind": "storage#object", "bucket": "bucket", "name": name, "size": str(len(content))},
            **{"generation": str(generation), "md5Hash": base64.b64encode(hashlib.md5(content).digest()).decode()},
            **dict.fromkeys(("updated", "timeCreated"), "2027-01-01T00:00:00.000Z"),
        }

    def listing(self):
        prefix, first, end = (self.query.get(key, "") for key in ("prefix", "startOffset", "endOffset"))
        names = [n for n in sorted(self.server.objects) if n.startswith(prefix) and first <= n and (not end or n < end)]
        nested = [name for name in names if self.query.get("delimiter") and "/" in name[len(prefix) :]]
        prefixes = sorted({name[: name.index("/", len(prefix)) + 1] for name in nested})
        items = [self.describe(name) for name in names if name not in nested]
        return {"kind": "storage#objects", "items": items, "prefixes": prefixes}

    def download(self, name):
        content, generation = self.server.objects[name]
        status, headers = 200, {"x-goog-generation": generation, "x-goog-metageneration": 1}
        if asked := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", "")):
            start = int(asked[1]) if asked[1] else max(0, len(content) - int(asked[2]))
            if start >= len(content):
                return self.error(416)
            part = content[start : int(asked[2]) + 1 if asked[1] and asked[2] else None]
            headers["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{len(content)}"
            status, content = 206, part
        self.server.downloads.append((name, len(content)))
        return status, content, headers

    def upload(self, body):
        name, uploads = self.query.get("name"), self.server.uploads
        if "upload_id" in self.query:
            name, received = uploads[self.query["upload_id"]]
            received += body
            if self.headers["Content-Range"].endswith("*"):
                return 308, b"", {"Range": f"bytes=0-{len(received) - 1}"}
            body = bytes(received)
        elif self.query["uploadType"] == "resumable":
            uploads[str(len(uploads))] = json.loads(body)["name"], bytearray()
            return 200, b"", {"Location": f"{self.server.url}{self.path}&upload_id={len(uploads) - 1}"}
        elif self.query["uploadType"] == "multipart":
            message = email.message_from_bytes(f"Content-Type: {self.headers['Content-Type']}\n\n".encode())
            _, metadata, content, _ = body.split(b"--" + message.get_boundary().encode())
            name, body = json.loads(metadata.split(b"\n\n", 1)[1])["name"], content.split(b"\n\n", 1)[1][:-1]
        if refusal := self.precondition(name):
            return refusal
        self.server.objects[name] = body, next(self.server.generations)
        return 200, self.describe(name), {}
