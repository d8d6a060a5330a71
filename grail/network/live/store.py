"""Buckets on S3: anybody's to read, and our own to write."""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

from urllib3.exceptions import HTTPError

from grail.network.live.s3 import (
    MIN_BYTES_PER_SECOND,
    PARALLEL_PARTS,
    BeyondEndError,
    DeniedError,
    Requests,
    Service,
    TransientError,
)
from grail.network.store import require_valid_key, require_within_limit
from grail.protocol.commitment import ReadCredentials
from grail.protocol.errors import ConfigError, OutageError
from grail.runtime.threads import in_parallel

_CHUNK_BYTES = 1 << 20
_PROGRESS_SECONDS = 10
_OPEN_BUCKETS = 300  # more than a subnet has UIDs
_MAX_PARTS = 10_000
_SAME_KEY_SECONDS = 1  # R2 answers 429 to a quicker write of the same key
_READ_KEYS = "R2_READ_ACCESS_KEY_ID and R2_READ_SECRET_ACCESS_KEY"
_WRITE_KEYS = "R2_WRITE_ACCESS_KEY_ID and R2_WRITE_SECRET_ACCESS_KEY"

log = logging.getLogger(__name__)


class Progress:
    """Of one large transfer, across its threads."""

    def __init__(self, service: Service, what: str, size: int) -> None:
        self._service, self._what, self._size = service, what, size
        self._lock = threading.Lock()
        self._done, self._shown = 0, time.monotonic()

    def add(self, count: int) -> None:
        self._service.on_progress()
        with self._lock:
            self._done += count
            if time.monotonic() - self._shown >= _PROGRESS_SECONDS:
                self._shown = time.monotonic()
                log.info("%s: %d of %d MB", self._what, self._done / 1e6, self._size / 1e6)


class S3Bucket:
    def __init__(self, requests: Requests) -> None:
        self._requests = requests

    def read(self, key: str, limit: int) -> bytes:
        return self._requests.retrying(partial(self._read, key, limit))

    def read_range(self, key: str, offset: int, length: int) -> bytes:
        if length == 0:  # HTTP cannot ask for that
            return b""
        span = f"bytes={offset}-{offset + length - 1}"
        try:
            return self._requests.retrying(partial(self._read, key, length, Range=span))
        except BeyondEndError:
            return b""

    def download(self, key: str, target: Path, limit: int) -> None:
        head, service = self._head(key), self._requests.service
        size = head["ContentLength"]
        require_within_limit(key, size, limit)
        progress = Progress(service, f"downloading {key}", size)
        spans = (
            range(size)[n : n + service.part_bytes] for n in range(0, size, service.part_bytes)
        )
        try:
            target.write_bytes(b"")
            fetch = partial(self._download_part, key, head["ETag"], target, progress)
            in_parallel(fetch, spans, PARALLEL_PARTS)
        except OSError as error:
            raise OutageError(f"cannot fetch {key}: {error.strerror}") from error

    def modified(self, key: str) -> float:
        return float(self._head(key)["LastModified"].timestamp())

    def keys(self, prefix: str) -> list[str]:
        require_valid_key(prefix.removesuffix("/"))
        keys: list[str] = []
        following: dict[str, str] = {}
        while True:
            page = self._requests.send("list_objects_v2", Prefix=prefix, **following)
            keys += [entry["Key"] for entry in page.get("Contents", ())]
            if not page.get("IsTruncated"):  # a short page is not the last
                return sorted(keys)
            following = {"ContinuationToken": page["NextContinuationToken"]}

    def _head(self, key: str) -> Any:
        return self._requests.send("head_object", Key=require_valid_key(key))

    def _read(self, key: str, limit: int, **conditions: str) -> bytes:
        chunks: list[bytes] = []
        self._get(key, limit, chunks.append, **conditions)
        return b"".join(chunks)

    def _download_part(
        self, key: str, etag: str, target: Path, done: Progress, span: range
    ) -> None:
        def write(chunk: bytes) -> None:
            done.add(file.write(chunk))

        def resume() -> None:
            # The ETag keeps parts of two versions from being joined.
            rest = f"bytes={file.tell()}-{span.stop - 1}"
            self._get(key, span.stop - file.tell(), write, Range=rest, IfMatch=etag)
            if file.tell() < span.stop:
                raise TransientError(f"{key} broke off")

        with target.open("r+b") as file:
            file.seek(span.start)
            while (before := file.tell()) < span.stop:
                try:
                    self._requests.retrying(resume)
                except OutageError:
                    if file.tell() - before < MIN_BYTES_PER_SECOND:  # else it is getting there
                        raise

    def _get(self, key: str, limit: int, sink: Callable[[bytes], None], **conditions: str) -> None:
        started, received = time.monotonic(), 0
        response = self._requests.send_once("get_object", Key=require_valid_key(key), **conditions)
        # `read1` of urllib3's stream returns what has come, where boto3's `read` waits for more.
        with response["Body"] as stream:
            if "Range" in conditions and "ContentRange" not in response:
                raise OutageError(f"the store does not serve a range of {key}")
            require_within_limit(key, response.get("ContentLength", 0), limit)
            try:
                while chunk := stream.read1(_CHUNK_BYTES):
                    received += len(chunk)
                    require_within_limit(key, received, limit)
                    sink(chunk)
                    allowed = self._requests.service.timeout + received / MIN_BYTES_PER_SECOND
                    if time.monotonic() - started > allowed:
                        raise OutageError(f"{key} trickles: {received:,} bytes in {allowed:.0f} s")
            except HTTPError as error:
                raise TransientError(f"{key} broke off: {type(error).__name__}") from None
        if received < response.get("ContentLength", 0):  # `read1` takes that for the end
            raise TransientError(f"{key} broke off after {received:,} bytes")


def bucket_opener(service: Service) -> Callable[[ReadCredentials], S3Bucket]:
    """Buckets stay open, since a client is slow to build and keeps its connections."""

    @lru_cache(_OPEN_BUCKETS)
    def open_bucket(keys: ReadCredentials) -> S3Bucket:
        return S3Bucket(Requests(service, keys.account, keys.key_id, keys.secret))

    return open_bucket


class S3Store(S3Bucket):
    def __init__(self, service: Service, public: ReadCredentials, key_id: str, secret: str) -> None:
        """`key_id` and `secret` can write, and never leave this host."""
        super().__init__(Requests(service, public.account, key_id, secret))
        self._public = public
        self._open = bucket_opener(service)
        self._lock = threading.Lock()
        self._written: dict[str, float] = {}  # when each recent key was

    @cached_property
    def credentials(self) -> ReadCredentials:
        """Nobody gets these to publish until they have read, and have failed to write."""
        key, content = f"probes/{secrets.token_hex(8)}", secrets.token_bytes(16)
        public = self._public
        reader = Requests(self._requests.service, public.account, public.key_id, public.secret)
        try:
            self.write(key, content)
        except TransientError:
            raise
        except OutageError as error:
            raise ConfigError(
                f"cannot write to bucket {public.account} ({error}): create a bucket of that "
                f"name, and check {_WRITE_KEYS}"
            ) from None
        try:
            self._require_read_only(reader, key, content)
        finally:
            with suppress(OutageError):
                self.delete(key)
        return public

    def write(self, key: str, data: bytes) -> None:
        self._change("put_object", key, Body=data)

    def upload(self, key: str, source: Path) -> None:
        size, service = source.stat().st_size, self._requests.service
        if size <= service.part_bytes:
            self.write(key, source.read_bytes())
            return
        # R2 wants all parts but the last to be of one size.
        part_bytes = max(service.part_bytes, -(-size // _MAX_PARTS))
        progress = Progress(service, f"uploading {key}", size)
        created = self._requests.send("create_multipart_upload", Key=require_valid_key(key))
        upload = {"UploadId": created["UploadId"]}

        def send_part(offset: int) -> dict[str, Any]:
            with source.open("rb") as file:
                file.seek(offset)
                data, number = file.read(part_bytes), offset // part_bytes + 1
            sent = self._requests.send(
                "upload_part", Key=key, PartNumber=number, Body=data, **upload
            )
            progress.add(len(data))
            return {"PartNumber": number, "ETag": sent["ETag"]}

        try:
            parts = in_parallel(send_part, range(0, size, part_bytes), PARALLEL_PARTS)
            self._change(
                "complete_multipart_upload", key, MultipartUpload={"Parts": parts}, **upload
            )
        except BaseException:
            with suppress(OutageError):  # parts that are left behind are billed
                self._requests.send_once("abort_multipart_upload", Key=key, **upload)
            raise

    def delete(self, key: str) -> None:
        self._change("delete_object", key)

    def open(self, credentials: ReadCredentials) -> S3Bucket:
        return self._open(credentials)

    def _change(self, operation: str, key: str, **arguments: Any) -> None:
        def attempt() -> None:
            if written := self._written.get(key):
                time.sleep(max(0, written + _SAME_KEY_SECONDS - time.monotonic()))
            try:
                self._requests.send_once(operation, Key=key, **arguments)
            finally:
                with self._lock:
                    now, earlier = time.monotonic(), self._written.items()
                    recent = {k: when for k, when in earlier if now - when < _SAME_KEY_SECONDS}
                    self._written = recent | {key: now}

        require_valid_key(key)
        self._requests.retrying(attempt)

    def _require_read_only(self, reader: Requests, key: str, content: bytes) -> None:
        try:
            if S3Bucket(reader).read(key, len(content)) != content:
                raise OutageError("it holds other bytes")
        except TransientError:
            raise
        except OutageError as error:
            raise ConfigError(f"the read keys cannot read ({error}): check {_READ_KEYS}") from None
        # Only a refusal is proof. Any other failure is raised, and the keys stay unpublished.
        other = f"{key}-by-reader"
        for operation, arguments in ("put_object", {"Body": b""}), ("delete_object", {}):
            with suppress(DeniedError):
                reader.send(operation, Key=other, **arguments)
                with suppress(OutageError):
                    self.delete(other)
                raise ConfigError(
                    f"the read keys go on chain, and they can write ({operation}): set "
                    f"{_READ_KEYS} to those of a token that can only read"
                )
