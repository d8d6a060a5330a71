"""Requests to R2 or another S3 service: where they go, their deadlines and their retries."""

import logging
import os
import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar
from urllib.parse import urlsplit

import boto3
import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from grail.protocol.errors import MissingObjectError, OutageError
from grail.runtime.threads import in_background

PARALLEL_PARTS = 8
# Beyond its timeout, a transfer gets a second for this many bytes.
MIN_BYTES_PER_SECOND = 128 << 10

_R2_DOMAIN = ".r2.cloudflarestorage.com"
_ATTEMPTS = 6
_FIRST_BACKOFF_SECONDS = 0.1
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
    """The reader's own settings. Another node contributes only a validated account id."""

    endpoint: str | None  # None for R2
    region: str | None
    path_style: bool
    timeout: float
    part_bytes: int = 16 << 20
    on_progress: Callable[[], None] = lambda: None

    def url(self, account: str) -> str:
        host = urlsplit(self.endpoint or f"https://account{_R2_DOMAIN}").hostname or ""
        if self.endpoint and not host.endswith(_R2_DOMAIN):
            return self.endpoint
        # On R2 each account has its own host, so ours would never serve another's bucket.
        return f"https://{account}.{host.partition('.')[2]}"


class Requests:
    """To the bucket that is named after an account, with one pair of keys."""

    def __init__(self, service: Service, account: str, key_id: str, secret: str) -> None:
        self.service, self.account = service, account
        url = service.url(account)
        config = Config(
            signature_version="s3v4",
            s3={"addressing_style": "path" if service.path_style else "auto"},
            connect_timeout=service.timeout,
            read_timeout=service.timeout,
            retries={"total_max_attempts": 1},  # ours also cover a body that breaks off
            max_pool_connections=2 * PARALLEL_PARTS,
            # R2 has refused the checksums that boto3 sends by default.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            defaults_mode="legacy",  # "auto" would ask a cloud's metadata address
        )
        with _session_lock:
            self._client = _session().client(
                "s3",
                endpoint_url=url,
                region_name=service.region or ("auto" if url.endswith(_R2_DOMAIN) else "us-east-1"),
                aws_access_key_id=key_id,
                aws_secret_access_key=secret,
                config=config,
            )

    def send(self, operation: str, **arguments: Any) -> Any:
        return self.retrying(partial(self.send_once, operation, **arguments))

    def send_once(self, operation: str, **arguments: Any) -> Any:
        """Errors carry a status and a code only: a server's message may quote the keys."""
        key = arguments.get("Key", "the bucket")
        failed = f"{operation} failed for {key}"
        request = partial(getattr(self._client, operation), Bucket=self.account, **arguments)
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
        raise _error_for(status)(f"{failed}: HTTP {status} {code}")

    def retrying(self, attempt: Callable[[], _Result]) -> _Result:
        """A second attempt is always made, and further ones until the timeout has passed."""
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


def _error_for(status: int) -> type[OutageError]:
    if status in (408, 429) or status >= 500:
        return TransientError
    return {401: DeniedError, 403: DeniedError, 416: BeyondEndError}.get(status, OutageError)


@cache
def _session() -> Any:
    """Blind to the AWS profiles of the host, which are about other buckets."""
    nowhere = (None, None, os.devnull, None)
    blind = {"profile": (None,) * 4, "config_file": nowhere, "credentials_file": nowhere}
    return boto3.Session(botocore_session=botocore.session.Session(session_vars=blind))
