"""Our end of a group with a server's workers: a torch group for SGLang, bare NCCL for vLLM."""

import base64
import ctypes
import socket
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, Protocol

import torch
from torch import Tensor

from grail.generate.engine import EngineError
from grail.generate.server_api import UPDATE_SECONDS
from grail.protocol.errors import OutageError

GROUP = "grail"
_C10D: Any = torch.distributed  # whose backends are not all built, or typed
_TIMEOUT = timedelta(seconds=UPDATE_SECONDS)
_NCCL_LIBRARY = "libnccl.so.2"  # which torch's CUDA build has loaded
_NCCL_SUM = 0
_NCCL_TYPES = {  # ncclDataType_t
    torch.int8: 0,
    torch.uint8: 1,
    torch.int32: 2,
    torch.int64: 4,
    torch.float16: 6,
    torch.float32: 7,
    torch.float64: 8,
    torch.bfloat16: 9,
}
_USE_FILES = "set GRAIL_TRAINER_WEIGHT_SYNC=file"


class Link(Protocol):
    """Our end of a group. `join` and `broadcast` block until the server's workers do the same."""

    address: dict[str, Any]  # by which they find it, in the fields of the server's request

    def join(self) -> None: ...

    def broadcast(self, tensors: Sequence[Tensor]) -> None: ...

    def close(self) -> None: ...


class TorchLink:
    """A torch process group like the one that SGLang makes. It is no part of our own ranks'."""

    def __init__(self, host: str, size: int, device: torch.device) -> None:
        self._host, self._size, self._device = host, size, device
        self._group: Any = None
        # By itself, the store would listen on every interface.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family)
        port = listener.getsockname()[1]
        self._store = _C10D.TCPStore(
            host, port, size, True, _TIMEOUT, False, master_listen_fd=listener.detach()
        )
        backend = "nccl" if device.type == "cuda" else "gloo"
        self.address = {"master_address": host, "master_port": port, "backend": backend}

    def join(self) -> None:
        self._group = torch_group(self._store, self._host, 0, self._size, self._device)

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        staged = [tensor.to(self._device).contiguous() for tensor in tensors]
        for work in [self._group.broadcast(tensor, 0) for tensor in staged]:
            work.wait(_TIMEOUT)

    def close(self) -> None:
        if self._group is not None:
            self._group.abort()


def torch_group(store: Any, host: str, rank: int, size: int, device: torch.device) -> Any:
    """Join a group under the keys that torch gives a named one, without registering it here."""
    for prefix in (GROUP, f"{GROUP}/", f"{device.type}/"):
        store = _C10D.PrefixStore(prefix, store)
    if device.type == "cuda":
        options = _C10D.ProcessGroupNCCL.Options()
        options._timeout = _TIMEOUT
        return _C10D.ProcessGroupNCCL(store, rank, size, options)
    options = _C10D.ProcessGroupGloo._Options()
    options._devices = [_C10D.ProcessGroupGloo.create_device(hostname=host)]
    options._timeout = _TIMEOUT
    return _C10D.ProcessGroupGloo(store, rank, size, options)


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


class NcclLink:
    """A bare NCCL communicator, which vLLM joins by its unique id.

    It calls the library itself, since `torch.cuda.nccl.init_rank` fails before Python 3.13.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        if device.type != "cuda":
            raise EngineError(
                f"vLLM takes weights only over NCCL, which needs the trainer on a GPU: {_USE_FILES}"
            )
        try:
            self._nccl = ctypes.CDLL(_NCCL_LIBRARY)
        except OSError as error:
            raise EngineError(f"cannot load NCCL ({error}): {_USE_FILES}") from None
        self._nccl.ncclGetErrorString.restype = ctypes.c_char_p
        self._size, self._device = size, device
        self._id, self._communicator = _UniqueId(), ctypes.c_void_p()
        self._call("ncclGetUniqueId", ctypes.byref(self._id))
        # NCCL has no deadline of its own. A call that hangs here holds up none of our other work.
        self._stream = torch.cuda.Stream(device)
        self.address = {"nccl_unique_id_b64": base64.b64encode(bytes(self._id)).decode()}

    def join(self) -> None:
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            communicator = ctypes.c_void_p()  # which `close` must not see half made
            self._call("ncclCommInitRank", ctypes.byref(communicator), self._size, self._id, 0)
            self._communicator = communicator
            # vLLM's workers begin with this.
            self._enqueue("ncclAllReduce", torch.zeros(1, device=self._device), _NCCL_SUM)
            self._stream.synchronize()

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            for tensor in tensors:
                self._enqueue("ncclBroadcast", tensor.to(self._device).contiguous(), 0)
            self._stream.synchronize()

    def close(self) -> None:
        communicator, self._communicator = self._communicator, ctypes.c_void_p()
        if communicator:
            self._call("ncclCommAbort", communicator)

    def _enqueue(self, collective: str, tensor: Tensor, operation_or_root: int) -> None:
        """Start a collective in place. Memory that is freed on our stream is reused only on it."""
        data, count = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.numel())
        kind, stream = _NCCL_TYPES[tensor.dtype], ctypes.c_void_p(self._stream.cuda_stream)
        self._call(
            collective, data, data, count, kind, operation_or_root, self._communicator, stream
        )

    def _call(self, name: str, *arguments: object) -> None:
        if result := getattr(self._nccl, name)(*arguments):
            raise OutageError(f"{name} failed: {self._nccl.ncclGetErrorString(result).decode()}")
