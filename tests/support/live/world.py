"""The three servers together, and the settings that join a node to them."""

import time

from grail.cli.settings import Settings
from grail.config import variable_name
from grail.network.wallet import write_hotkey
from grail.node.connect import connect
from tests.support.live.node import Node
from tests.support.live.relay import PUBLIC_KEY, Relay
from tests.support.live.s3 import Proxy
from tests.support.live.subtensor import NETUID, Subtensor

API_KEY = "provider-api-key"  # in the node's URL, where providers put theirs


class LiveWorld:
    rewrites = 3  # of one key, at one a second

    def __init__(self, folder, minio, block_seconds=0.25):
        self.folder, self.minio, self.chain = folder, minio, Subtensor()
        self.node, self.proxy = Node(self.chain, block_seconds), Proxy(minio)
        self.relays = [Relay(lambda: self.chain.time_of(self.chain.head)) for _ in range(2)]
        self.secrets = [API_KEY, *minio.keys["read"], *minio.keys["write"]]
        self.buckets, self.addresses, self._joined = {}, {}, []

    def enrol(self, name, uid=None, permit=False, **changes):
        """The settings of a node with a wallet and a bucket, and with a UID if one is given."""
        hotkey = write_hotkey(self.folder / "wallets", "test", name, name.encode().ljust(32))
        self.addresses[name] = hotkey.address
        if name not in self.buckets:
            self.buckets[name] = self.minio.new_bucket()
        if uid is not None:
            self.chain.register(uid, hotkey.address, permit)
            self.make_blocks(1)
        settings = {
            "netuid": NETUID,
            "network": "local",
            "chain_endpoint": f"{self.node.url}/{API_KEY}/{name}",
            "preset": "local",
            "drand_relays": ",".join(relay.url for relay in self.relays),
            "drand_public_key": PUBLIC_KEY,
            "wallet_path": self.folder / "wallets",
            "wallet_cold": "test",
            "wallet_hot": name,
            "r2_endpoint_url": self.proxy.url,
            "r2_account_id": self.buckets[name],
            "cache_dir": self.folder / name / "cache",
            "device": "cpu",
        }
        for use, (key_id, secret) in self.minio.keys.items():
            settings |= {f"r2_{use}_access_key_id": key_id, f"r2_{use}_secret_access_key": secret}
        return settings | changes

    def join(self, name, uid=None, permit=False, **changes):
        self._joined.append(connect(Settings(**self.enrol(name, uid, permit, **changes))))
        return self._joined[-1]

    def home(self, name, uid=None, permit=False, **changes):
        """A folder whose `.env` alone sets a node up."""
        changes = {"state_dir": self.folder / name / "state"} | changes
        settings = self.enrol(name, uid, permit, **changes).items()
        lines = [f"{variable_name(key)}={value}\n" for key, value in settings if value is not None]
        (self.folder / name).mkdir(exist_ok=True)
        (self.folder / name / ".env").write_text("".join(lines))
        return self.folder / name

    def make_blocks(self, count):
        for _ in range(count):
            self.chain.make_block()
        self.node.flush()
        time.sleep(0.06)  # for the clients' own threads

    def leaks(self, text):
        return [secret for secret in self.secrets if secret in text]

    def close(self):
        for subnet in self._joined:
            subnet.chain.close()
        for server in (self.node, self.proxy, *self.relays):
            server.close()
