"""`Store` on R2 or another S3 service: anybody's bucket to read, and our own to write."""

import logging
import os
import random
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import boto3
import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from urllib3.exceptions import HTTPError

from grail.network.store import PAGE_KEYS, require_valid_key, require_within_limit
from grail.protocol.commitment import ReadCredentials
from grail.protocol.errors import ConfigError, MissingObjectError, OutageError
from grail.runtime.threads import in_background, in_parallel

_PARALLEL_PARTS = 8
# Beyond its timeout, a transfer gets a second for this many bytes.
MIN_BYTES_PER_SECOND = 128 << 10

_R2_DOMAIN = ".r2.cloudflarestorage.com"
_ATTEMPTS = 6
_CUT_OFF = ("ClientDisconnect", "RequestTimeout")  # R2's and S3's HTTP 400 for a broken upload
_FIRST_BACKOFF_SECONDS = 0.1
_CHUNK_BYTES = 1 << 20
_PROGRESS_SECONDS = 10
_OPEN_BUCKETS = 300  # more than a subnet has UIDs
_MAX_PARTS = 10_000
_SAME_KEY_SECONDS = 1  # R2 answers 429 to a quicker write of the same key
_READ_KEYS = "R2_READ_ACCESS_KEY_ID and R2_READ_SECRET_ACCESS_KEY"
_WRITE_KEYS = "R2_WRITE_ACCESS_KEY_ID and R2_WRITE_SECRET_ACCESS_KEY"
_session_lock = threading.Lock()

_Result = TypeVar("_Result")

log = logging.getLogger(__name__)


class TransientError(OutageError):
    """The same request may well succeed in a moment."""


class DeniedError(OutageError):
    """The keys do not allow the request."""


class BeyondEndError(OutageError):
    """The range starts after the object's last byte."""


@dataclass(frozen=True)
class Service:
    """Where buckets are, by our own settings. Another node gives only a validated account id."""

    endpoint: str | None  # None for R2
    region: str | None
    path_style: bool
    timeout: float
    part_bytes: int = 16 << 20
    on_progress: Callable[[], None] = lambda: None

    def url(self, account: str) -> str:
        """Return the endpoint that serves an account's bucket."""
        host = urlsplit(self.endpoint or f"https://account{_R2_DOMAIN}").hostname or ""
        if self.endpoint and not host.endswith(_R2_DOMAIN):
            return self.endpoint
        # On R2 each account has its own host, so ours would never serve another's bucket.
        return f"https://{account}.{host.partition('.')[2]}"


def jurisdiction_of(endpoint: str) -> str | None:
    """Return the jurisdiction, such as `eu`, of an R2 endpoint that has one."""
    host = urlsplit(endpoint).hostname or ""
    labels = host.removesuffix(_R2_DOMAIN).split(".")
    return labels[1] if host.endswith(_R2_DOMAIN) and len(labels) > 1 else None


class S3Client:
    """Sends requests, with deadlines and retries, to an account's bucket with one pair of keys."""

    def __init__(self, service: Service, account: str, key_id: str, secret: str) -> None:
        self.service, self.account = service, account
        url = service.url(account)
        config = Config(
            signature_version="s3v4",
            s3={"addressing_style": "path" if service.path_style else "auto"},
            connect_timeout=service.timeout,
            read_timeout=service.timeout,
            retries={"total_max_attempts": 1},  # ours also cover a body that breaks off
            max_pool_connections=2 * _PARALLEL_PARTS,
            # R2 has refused the checksums that boto3 sends by default.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            defaults_mode="legacy",  # "auto" would ask a cloud's metadata address
        )
        with _session_lock:
            self._boto = _session().client(
                "s3",
                endpoint_url=url,
                region_name=service.region or ("auto" if url.endswith(_R2_DOMAIN) else "us-east-1"),
                aws_access_key_id=key_id,
                aws_secret_access_key=secret,
                config=config,
            )

    def send(self, operation: str, **arguments: Any) -> Any:
        """Send a request, and again after a transient failure."""
        return self.retrying(partial(self.send_once, operation, **arguments))

    def send_once(self, operation: str, **arguments: Any) -> Any:
        """Send a request once. Errors have only a status and a code: a message may quote keys."""
        key = arguments.get("Key", "the bucket")
        failed = f"{operation} failed for {key}"
        request = partial(getattr(self._boto, operation), Bucket=self.account, **arguments)
        seconds = self.service.timeout + len(arguments.get("Body", b"")) / MIN_BYTES_PER_SECOND
        try:
            # boto3's own timeouts bound only the gap between two bytes.
            return in_background(request).result(seconds)
        except ClientError as error:
            status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
            code = str(error.response.get("Error", {}).get("Code"))[:40]
        except Exception as error:  # noqa: BLE001 (a bad reply can break boto3's parser in any way)
            kind = TransientError if isinstance(error, BotoCoreError | OSError) else OutageError
            raise kind(f"{failed}: {type(error).__name__}") from None
        if status == 404 and code in ("404", "NoSuchKey"):
            raise MissingObjectError(f"{key} is not in the bucket")
        raise _error_for(status, code)(f"{failed}: HTTP {status} {code}")

    def retrying(self, attempt: Callable[[], _Result]) -> _Result:
        """Repeat `attempt` after transient errors: always once, then until the timeout."""
        deadline = time.monotonic() + self.service.timeout
        for failures in range(_ATTEMPTS - 1):
            try:
                return attempt()
            except TransientError as error:
                if failures and time.monotonic() > deadline:
                    raise
                log.debug("%s; trying again", error)
            time.sleep(_FIRST_BACKOFF_SECONDS * 2**failures * random.uniform(1, 2))
        return attempt()


def _error_for(status: int, code: str) -> type[OutageError]:
    if status in (408, 429) or status >= 500 or code in _CUT_OFF:
        return TransientError
    return {401: DeniedError, 403: DeniedError, 416: BeyondEndError}.get(status, OutageError)


@cache
def _session() -> Any:
    """Return a session that ignores the host's AWS profiles, which are about other buckets."""
    nowhere = (None, None, os.devnull, None)
    blind = {"profile": (None,) * 4, "config_file": nowhere, "credentials_file": nowhere}
    return boto3.Session(botocore_session=botocore.session.Session(session_vars=blind))


class Progress:
    """Counts and logs the bytes of one large transfer, across its threads."""

    def __init__(self, service: Service, what: str, size: int) -> None:
        self._service, self._what, self._size = service, what, size
        self._lock = threading.Lock()
        self._done, self._shown = 0, time.monotonic()

    def add(self, count: int) -> None:
        """Count bytes that have moved, and tell the service's listener."""
        self._service.on_progress()
        with self._lock:
            self._done += count
            if time.monotonic() - self._shown >= _PROGRESS_SECONDS:
                self._shown = time.monotonic()
                log.info("%s: %d of %d MB", self._what, self._done / 1e6, self._size / 1e6)


class S3Bucket:
    """`Bucket` on S3, within limits on size and time whatever the server sends."""

    def __init__(self, client: S3Client) -> None:
        self._client = client

    def read(self, key: str, limit: int) -> bytes:
        return self._client.retrying(partial(self._read, key, limit))

    def read_range(self, key: str, offset: int, length: int) -> bytes:
        if length == 0:  # HTTP cannot ask for that
            return b""
        span = f"bytes={offset}-{offset + length - 1}"
        try:
            return self._client.retrying(partial(self._read, key, length, Range=span))
        except BeyondEndError:
            return b""

    def download(self, key: str, target: Path, limit: int) -> None:
        head, service = self._head(key), self._client.service
        size = head["ContentLength"]
        require_within_limit(key, size, limit)
        progress = Progress(service, f"downloading {key}", size)
        spans = (
            range(size)[n : n + service.part_bytes] for n in range(0, size, service.part_bytes)
        )
        try:
            target.write_bytes(b"")
            fetch = partial(self._download_part, key, head["ETag"], target, progress)
            in_parallel(fetch, spans, _PARALLEL_PARTS)
        except OSError as error:
            raise OutageError(f"cannot fetch {key}: {error.strerror}") from error

    def modified(self, key: str) -> float:
        return float(self._head(key)["LastModified"].timestamp())

    def keys(self, prefix: str) -> list[str]:
        require_valid_key(prefix.removesuffix("/"))
        keys: list[str] = []
        following: dict[str, str] = {}
        while True:
            page = self._client.send("list_objects_v2", Prefix=prefix, **following)
            keys += [entry["Key"] for entry in page.get("Contents", ())]
            if not page.get("IsTruncated"):  # a short page is not the last
                return sorted(keys)
            following = {"ContinuationToken": page["NextContinuationToken"]}

    def sizes(self, prefix: str) -> dict[str, int]:
        require_valid_key(prefix.removesuffix("/"))
        page = self._client.send("list_objects_v2", Prefix=prefix, Delimiter="/", MaxKeys=PAGE_KEYS)
        return {entry["Key"]: entry["Size"] for entry in page.get("Contents", ())}

    def _head(self, key: str) -> Any:
        return self._client.send("head_object", Key=require_valid_key(key))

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
                    self._client.retrying(resume)
                except OutageError:
                    if file.tell() - before < MIN_BYTES_PER_SECOND:  # else it is getting there
                        raise

    def _get(self, key: str, limit: int, sink: Callable[[bytes], None], **conditions: str) -> None:
        started, received = time.monotonic(), 0
        response = self._client.send_once("get_object", Key=require_valid_key(key), **conditions)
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
                    allowed = self._client.service.timeout + received / MIN_BYTES_PER_SECOND
                    if time.monotonic() - started > allowed:
                        raise OutageError(f"{key} trickles: {received:,} bytes in {allowed:.0f} s")
            except HTTPError as error:
                raise TransientError(f"{key} broke off: {type(error).__name__}") from None
        if received < response.get("ContentLength", 0):  # `read1` takes that for the end
            raise TransientError(f"{key} broke off after {received:,} bytes")


def bucket_opener(service: Service) -> Callable[[ReadCredentials], S3Bucket]:
    """Return an opener that keeps its buckets: a client is slow to build, and pools connections."""

    @lru_cache(_OPEN_BUCKETS)
    def open_bucket(keys: ReadCredentials) -> S3Bucket:
        return S3Bucket(S3Client(service, keys.account, keys.key_id, keys.secret))

    return open_bucket


class S3Store(S3Bucket):
    """`Store` on S3. `key_id` and `secret` can write, and never leave this host."""

    def __init__(self, service: Service, public: ReadCredentials, key_id: str, secret: str) -> None:
        super().__init__(S3Client(service, public.account, key_id, secret))
        self._public = public
        self._open = bucket_opener(service)
        self._lock = threading.Lock()
        self._written: dict[str, float] = {}  # when each recent key was

    @cached_property
    def credentials(self) -> ReadCredentials:
        """The read keys, once a probe has shown that they can read and cannot write."""
        key, content = f"probes/{secrets.token_hex(8)}", secrets.token_bytes(16)
        public = self._public
        reader = S3Client(self._client.service, public.account, public.key_id, public.secret)
        try:
            self.write(key, content)
        except TransientError:
            raise
        except OutageError as error:
            raise ConfigError(
                f"cannot write to bucket {public.account} ({error}): create a bucket of that "
                f"name with no jurisdiction, and check {_WRITE_KEYS}"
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
        size, service = source.stat().st_size, self._client.service
        if size <= service.part_bytes:
            self.write(key, source.read_bytes())
            return
        # R2 wants all parts but the last to be of one size.
        part_bytes = max(service.part_bytes, -(-size // _MAX_PARTS))
        progress = Progress(service, f"uploading {key}", size)
        created = self._client.send("create_multipart_upload", Key=require_valid_key(key))
        upload = {"UploadId": created["UploadId"]}

        def send_part(offset: int) -> dict[str, Any]:
            with source.open("rb") as file:
                file.seek(offset)
                data, number = file.read(part_bytes), offset // part_bytes + 1
            sent = self._client.send("upload_part", Key=key, PartNumber=number, Body=data, **upload)
            progress.add(len(data))
            return {"PartNumber": number, "ETag": sent["ETag"]}

        try:
            parts = in_parallel(send_part, range(0, size, part_bytes), _PARALLEL_PARTS)
            self._change(
                "complete_multipart_upload", key, MultipartUpload={"Parts": parts}, **upload
            )
        except BaseException:
            with suppress(OutageError):  # parts that are left behind are billed
                self._client.send_once("abort_multipart_upload", Key=key, **upload)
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
                self._client.send_once(operation, Key=key, **arguments)
            finally:
                with self._lock:
                    now, earlier = time.monotonic(), self._written.items()
                    recent = {k: when for k, when in earlier if now - when < _SAME_KEY_SECONDS}
                    self._written = recent | {key: now}

        require_valid_key(key)
        self._client.retrying(attempt)

    def _require_read_only(self, reader: S3Client, key: str, content: bytes) -> None:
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
