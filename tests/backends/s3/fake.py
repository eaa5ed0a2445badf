"""A bucket in memory, behind the four calls of a boto3 client that the backend makes, with a hook on each request."""

import hashlib
import io
import threading
from collections import Counter
from typing import NamedTuple

from botocore.exceptions import ClientError

from pagestore.backends import open_backend

LOCATION = "s3://bucket/store"


class Request(NamedTuple):
    verb: str
    key: str  # without the store's prefix
    options: dict

    def is_(self, verb, start):
        return self.verb == verb and self.key.startswith(start)


def refusal(status, code, retries=0, message=None):
    metadata = {"HTTPStatusCode": status, "RetryAttempts": retries}
    return ClientError({"Error": {"Code": code, "Message": message or code}, "ResponseMetadata": metadata}, "request")


class FakeBucket:
    def __init__(self, page_size=1000):
        self.objects = {}
        self.page_size = page_size
        self._lock = threading.Lock()

    def open(self, hook=None, *, create=True, readonly=False):
        """A handle with a client of its own, as another host would have. The client is its `client`."""
        client = FakeClient(self, hook)
        backend = open_backend(LOCATION, create=create, readonly=readonly, client=client)
        backend.client = client
        return backend

    def packs(self):
        return {key: body for key, body in self.objects.items() if key.startswith("store/packs/")}

    def size(self):
        return sum(map(len, self.objects.values()))

    def apply(self, verb, options):
        with self._lock:
            return getattr(self, f"_{verb.lower()}")(**options)

    def _get(self, Bucket, Key, Range=None):
        if Key not in self.objects:
            raise refusal(404, "NoSuchKey")
        body = self.objects[Key]
        if Range is None:
            return {"Body": io.BytesIO(body), "ETag": _etag(body), "ContentLength": len(body)}
        first, last = map(int, Range.removeprefix("bytes=").split("-"))
        if first >= len(body):
            raise refusal(416, "InvalidRange")
        return {"Body": io.BytesIO(body[first : last + 1]), "ETag": "unused"}

    def _put(self, Bucket, Key, Body, IfMatch=None, IfNoneMatch=None):
        if IfMatch and Key not in self.objects:
            raise refusal(404, "NoSuchKey")
        if (IfNoneMatch and Key in self.objects) or (IfMatch and IfMatch != _etag(self.objects[Key])):
            raise refusal(412, "PreconditionFailed")
        self.objects[Key] = Body
        return {"ETag": "unused" if Key.endswith(".pack") else _etag(Body)}

    def _list(self, Bucket, Prefix, Delimiter, ContinuationToken=""):
        keys = sorted(
            key
            for key in self.objects
            if key.startswith(Prefix) and Delimiter not in key[len(Prefix) :] and key > ContinuationToken
        )
        page = keys[: self.page_size]
        reply = (
            {"Contents": [{"Key": key, "Size": len(self.objects[key]), "ETag": self._listed_etag(key)} for key in page]}
            if page
            else {}
        )
        return reply | ({"IsTruncated": True, "NextContinuationToken": page[-1]} if page != keys else {})

    def _listed_etag(self, key):
        return "unused" if key.endswith(".pack") else _etag(self.objects[key])

    def _delete(self, Bucket, Delete):
        if len(Delete["Objects"]) > 1000:
            raise refusal(400, "MalformedXML")
        for item in Delete["Objects"]:
            self.objects.pop(item["Key"], None)
        return {}


class FakeClient:
    """`hook(request, send)` stands for the network: it may call `send` late, twice or never."""

    def __init__(self, bucket, hook=None):
        self.bucket = bucket
        self.hook = hook
        self.log = []

    def counts(self):
        """The requests since the last call, by verb."""
        log, self.log = self.log, []
        return Counter(request.verb for request in log)

    def before(self, verb, start, action):
        """Run `action` once, just before the next such request."""

        def hook(request, send):
            if request.is_(verb, start):
                self.hook = None
                action()
            return send()

        self.hook = hook

    def get_object(self, **options):
        return self._request("GET", options["Key"], options)

    def put_object(self, **options):
        return self._request("PUT", options["Key"], options)

    def list_objects_v2(self, **options):
        return self._request("LIST", options["Prefix"], options)

    def delete_objects(self, **options):
        return self._request("DELETE", options["Delete"]["Objects"][0]["Key"], options)

    def close(self):
        pass

    def _request(self, verb, key, options):
        request = Request(verb, key.removeprefix("store/"), options)
        self.log.append(request._replace(options={}))
        if self.hook is None:
            return self.bucket.apply(verb, options)
        return self.hook(request, lambda: self.bucket.apply(verb, options))


def _etag(body):
    return f'"{hashlib.md5(body).hexdigest()}"'
