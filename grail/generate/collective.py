"""Weights from our memory into a server's, as broadcasts in a group of us and its workers.

Each server has a group of its own, in which we are rank 0, so one that fails stalls no other.
"""

import asyncio
import ipaddress
import os
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from urllib.parse import urlsplit

import torch
from pydantic import BaseModel, Field
from torch import Tensor

from grail.generate.endpoint import Endpoint, RefusedError
from grail.generate.engine import EngineError
from grail.generate.links import GROUP, Link, NcclLink, TorchLink
from grail.generate.server_api import QUICK_SECONDS, UPDATE_SECONDS, VLLM, Api, SGLang
from grail.model.batch import runs_within
from grail.protocol.errors import OutageError
from grail.runtime.loop import in_thread
from grail.runtime.threads import in_background

BUCKET_BYTES = 256 << 20  # which a server, and our GPU, hold at once beside their weights


@dataclass(frozen=True, eq=False)
class HeldWeights:
    """A model's tensors on the host, under their names in a checkpoint. They never change."""

    tensors: Mapping[str, Tensor]
    device: torch.device  # from which they are sent

    def buckets(self) -> list[dict[str, Tensor]]:
        """Cut the tensors into those of each request."""
        items = list(self.tensors.items())
        runs = runs_within([tensor.nbytes for _, tensor in items], BUCKET_BYTES)
        return [dict(items[run]) for run in runs]


class _ServerInfo(BaseModel):
    """How SGLang was started."""

    device: str
    tp_size: int = Field(ge=1)
    pp_size: int = 1
    dp_size: int = 1


class _WorldSize(BaseModel):
    """How many workers vLLM has."""

    world_size: int = Field(ge=1)


class Sender:
    """Brings one server to weights that we hold. Its group lasts until either side fails."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._link: Link | None = None
        self._sent: str | None = None

    async def send(self, weights: HeldWeights, version: str) -> None:
        """Pause the server, replace its weights, label them, and resume whatever happened."""
        api = self._api
        try:
            if await api.version() != self._sent:  # it has restarted, or was never ours
                self.close()
            if isinstance(api, SGLang):
                await self._to_sglang(api, weights, version)
            elif isinstance(api, VLLM):
                await self._to_vllm(api, weights, version)
        except BaseException:
            self.close()
            raise
        self._sent = version

    def close(self) -> None:
        """Leave the group. That may wait for a broadcast that hangs, so it gets a thread."""
        if self._link:
            held, self._link = [self._link], None
            in_background(lambda: held.pop().close())

    async def _to_sglang(self, api: SGLang, weights: HeldWeights, version: str) -> None:
        call, named = partial(api.endpoint.call, seconds=UPDATE_SECONDS), {"group_name": GROUP}
        async with api.paused("The server must run the same architecture, and reach this host"):
            # If this fails halfway, the old label must not vouch for what is left.
            await call("/update_weight_version", {"new_version": "loading"})
            link = self._link or await self._join_sglang(api.endpoint, weights.device)
            await call("/begin_weight_update", {})
            buckets = weights.buckets()
            for bucket in buckets:
                body = _describe(bucket, "dtypes") | named | {"flush_cache": bucket is buckets[-1]}
                send = partial(link.broadcast, [*bucket.values()])
                await _together(api.endpoint, "/update_weights_from_distributed", body, send)
            await call("/end_weight_update", {})
            await call("/update_weight_version", {"new_version": version})

    async def _join_sglang(self, endpoint: Endpoint, device: torch.device) -> Link:
        info = endpoint.parse(
            _ServerInfo, await endpoint.call("/server_info", seconds=QUICK_SECONDS)
        )
        if info.pp_size * info.dp_size > 1:
            raise EngineError(
                f"SGLang at {endpoint.url} has pipeline or data parallelism, and takes weights by "
                "a collective only with tensor parallelism: start several servers instead"
            )
        named = {"group_name": GROUP}
        for leftover, body in (
            ("/end_weight_update", {}),
            ("/destroy_weights_update_group", named),
        ):
            with suppress(RefusedError):  # unless an earlier attempt has left one, there is none
                await endpoint.call(leftover, body, seconds=UPDATE_SECONDS)
        device = device if info.device == "cuda" else torch.device("cpu")
        host = await in_thread(partial(_own_address, endpoint.url, device))
        link = self._link = TorchLink(host, 1 + info.tp_size, device)
        group = {**link.address, **named, "rank_offset": 1, "world_size": 1 + info.tp_size}
        await _together(endpoint, "/init_weights_update_group", group, link.join)
        return link

    async def _to_vllm(self, api: VLLM, weights: HeldWeights, version: str) -> None:
        call = partial(api.endpoint.call, seconds=UPDATE_SECONDS)
        async with api.updating(version):
            link = self._link or await self._join_vllm(api.endpoint, weights.device)
            await call("/start_weight_update", {})
            for bucket in weights.buckets():
                body = {"update_info": _describe(bucket, "dtype_names")}
                send = partial(link.broadcast, [*bucket.values()])
                await _together(api.endpoint, "/update_weights", body, send)
            await call("/finish_weight_update", {})

    async def _join_vllm(self, endpoint: Endpoint, device: torch.device) -> Link:
        reply = await endpoint.call("/get_world_size", seconds=QUICK_SECONDS)
        size = 1 + endpoint.parse(_WorldSize, reply).world_size
        await in_thread(partial(_own_address, endpoint.url, device))
        link = self._link = NcclLink(size, device)
        body = {"init_info": {**link.address, "rank_offset": 1, "world_size": size}}
        try:
            await _together(endpoint, "/init_weight_transfer_engine", body, link.join)
        except OutageError as error:
            raise OutageError(f"{error}. vLLM needs {VLLM.TRANSFER_FLAG}") from None
        return link


async def _together(endpoint: Endpoint, path: str, body: object, ours: Callable[[], None]) -> None:
    """Have the server do its half of a collective while a thread does ours."""
    request = asyncio.ensure_future(endpoint.call(path, body, seconds=UPDATE_SECONDS))
    try:
        async with asyncio.timeout(UPDATE_SECONDS):
            await asyncio.gather(request, in_thread(ours))
    except (RuntimeError, TimeoutError) as error:
        raise OutageError(
            f"the collective of {path} with the engine at {endpoint.url} failed: {error!r:.300}"
        ) from None
    finally:
        request.cancel()


def _describe(bucket: Mapping[str, Tensor], dtypes_field: str) -> dict[str, object]:
    return {
        "names": list(bucket),
        dtypes_field: [str(tensor.dtype).removeprefix("torch.") for tensor in bucket.values()],
        "shapes": [list(tensor.shape) for tensor in bucket.values()],
    }


def _own_address(url: str, device: torch.device) -> str:
    """Return our address on the route to a server. Nothing is sent to find it."""
    try:
        places = socket.getaddrinfo(urlsplit(url).hostname, 1, type=socket.SOCK_DGRAM)
        family, kind, _, _, place = min(places, key=lambda each: each[0] != socket.AF_INET)
        with socket.socket(family, kind) as probe:
            probe.connect(place)
            own: str = probe.getsockname()[0]
    except OSError as error:
        raise OutageError(f"there is no route to the engine at {url}: {error}") from None
    is_local = own == place[0] or ipaddress.ip_address(own).is_loopback
    if device.type == "cuda" and not is_local and os.environ.get("NCCL_SOCKET_IFNAME") == "lo":
        raise EngineError(
            f"NCCL is kept to loopback, and the engine at {url} is on another host: set "
            f"NCCL_SOCKET_IFNAME to the interface that has {own}"
        )
    return own
