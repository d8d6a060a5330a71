"""The loopback server, with both engines' collective routes. It receives over real gloo."""

import base64
from datetime import timedelta

import torch
import torch.distributed as dist

from grail.generate.links import TorchLink, torch_group
from tests.support.engine_server import EngineServer
from tests.support.records import vectors

CPU = torch.device("cpu")
RECORDED = vectors("engines/sglang-collective.json")


class GlooForNccl(TorchLink):
    """Stands in for `NcclLink`, which needs two GPUs. Its unique id holds its port."""

    def __init__(self, size, device):
        super().__init__("127.0.0.1", size, CPU)
        unique_id = self.address["master_port"].to_bytes(128)
        self.address = {"nccl_unique_id_b64": base64.b64encode(unique_id).decode()}


class CollectiveServer(EngineServer):
    refused_buckets = 0  # a fault that a test may switch on

    def __init__(self, kind, folder, port=0):
        super().__init__(kind, folder, port)
        self.folder, self.group, self.received = folder, None, None

    def answer(self, path, body, authorization):
        route = getattr(self, f"{self.kind}_{path[1:]}", None)
        if route is None:
            return super().answer(path, body, authorization)
        self.requests.append((path, body))
        assert self.paused or body is None
        is_done = route(**body or {})
        if self.kind == "vllm":
            return 200 if is_done else 500, {"world_size": 1}
        recorded = RECORDED[path if is_done else f"{path}, refused"]
        return recorded["status"], recorded["response"]

    def _join(self, host, port, rank_offset, world_size):
        store = dist.TCPStore(host, port, world_size, False, timedelta(seconds=30))
        self.group = torch_group(store, "127.0.0.1", rank_offset, world_size, CPU)
        return True

    def _begin(self):
        was_closed = self.received is None
        self.received = self.received or {}
        return was_closed

    def _receive(self, names, dtypes, shapes):
        if self.refused_buckets or self.group is None or self.received is None:
            self.refused_buckets = max(0, self.refused_buckets - 1)
            return False
        for name, dtype, shape in zip(names, dtypes, shapes, strict=True):
            self.received[name] = torch.empty(shape, dtype=getattr(torch, dtype))
            self.group.broadcast(self.received[name], 0).wait()
        return True

    def _end(self):
        received, self.received = self.received, None
        if received:
            self.model.load_tensors(self.folder, received)
        return received is not None

    # The arguments are the fields of SGLang 1.0.1's requests, and of vLLM 0.35's.

    def sglang_server_info(self):
        return True

    def sglang_update_weight_version(self, new_version):
        self.version = new_version
        return True

    def sglang_init_weights_update_group(
        self, master_address, master_port, rank_offset, world_size, group_name, backend
    ):
        assert (self.group, group_name, backend) == (None, "grail", "gloo")
        return self._join(master_address, master_port, rank_offset, world_size)

    def sglang_destroy_weights_update_group(self, group_name):
        group, self.group = self.group, None
        return group is not None

    def sglang_update_weights_from_distributed(
        self, names, dtypes, shapes, group_name, flush_cache
    ):
        return self._receive(names, dtypes, shapes)

    sglang_begin_weight_update = vllm_start_weight_update = _begin
    sglang_end_weight_update = vllm_finish_weight_update = _end
    vllm_get_world_size = sglang_server_info

    def vllm_init_weight_transfer_engine(self, init_info):
        unique_id = base64.b64decode(init_info.pop("nccl_unique_id_b64"), validate=True)
        return self._join("127.0.0.1", int.from_bytes(unique_id), **init_info)

    def vllm_update_weights(self, update_info):
        assert update_info.keys() == {"names", "dtype_names", "shapes"}
        if not (is_done := self._receive(*update_info.values())):
            self.received = None
        return is_done
