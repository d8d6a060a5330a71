"""The rules of one subnet that grail depends on, over state in the real runtime's encoding."""

import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from hashlib import blake2b

from bittensor.sp_core import Keypair

from tests.support.live.runtime import Runtime

NETUID = 7
FIRST_BLOCK = 1000
TEMPO = 360


class PoolError(Exception):
    pass


@dataclass
class Pending:
    data: str
    extrinsic: dict
    earliest: int
    expiry: int
    watchers: list = field(default_factory=list)


@dataclass
class Block:
    storage: dict
    neurons: dict  # hotkey and permit by UID
    extrinsics: list


def block_hash(number):
    return "0x" + blake2b(b"%d" % number, digest_size=28).hexdigest() + f"{number:08x}"


class Subtensor:
    """Timestamps are 12 s apart however fast blocks are made, and start near the present."""

    def __init__(self):
        self.runtime, self.lock = Runtime(), threading.RLock()
        self.head, self.lag, self.owner = FIRST_BLOCK, 0, None
        self.start_time = int(time.time())
        self.blocks = {FIRST_BLOCK: Block({}, {}, [])}
        self.pool, self.nonces, self.calls = [], Counter(), []
        self.commit_budget, self.on_block = 3100, []
        self._storage, self._neurons = {}, {}
        self._last_update, self._spent = Counter(), Counter()
        self.set(MinAllowedWeights=1, Tempo=TEMPO, LastEpochBlock=FIRST_BLOCK)
        self.set(CommitRevealWeightsEnabled=False, WeightsSetRateLimit=0)
        self.make_block()

    @property
    def finalized(self):
        return max(FIRST_BLOCK, self.head - self.lag)

    def time_of(self, number):
        return self.start_time + 12 * (number - FIRST_BLOCK)

    def put(self, pallet, name, params, value):
        """From the next block on."""
        with self.lock:
            key = self.runtime.key(pallet, name, *params)
            self._storage[key] = self.runtime.value(pallet, name, value)

    def set(self, **hyperparameters):
        for name, value in hyperparameters.items():
            self.put("SubtensorModule", name, [NETUID], value)

    def register(self, uid, hotkey, permit=False):
        with self.lock:
            if uid in self._neurons:
                old = self._neurons[uid][0]
                del self._storage[self.runtime.key("SubtensorModule", "Uids", NETUID, old)]
            for vacant in set(range(uid)) - self._neurons.keys():  # UIDs have no gaps
                self.register(vacant, Keypair.create_from_uri(f"//{vacant}").ss58_address)
            self._neurons[uid] = hotkey, permit
            self.owner = self._neurons[0][0]
            self.put("SubtensorModule", "Uids", [NETUID, hotkey], uid)
            self.set(ValidatorPermit=[permit for _, (_, permit) in sorted(self._neurons.items())])
            self._touch()

    def metagraph(self, number):
        rows = [row for _, row in sorted(self.blocks[number].neurons.items())]
        fields = {
            "netuid": NETUID,
            "block": number,
            "hotkeys": [hotkey for hotkey, _ in rows],
            "validator_permit": [permit for _, permit in rows],
            "total_stake": [7] * len(rows),
        }
        return self.runtime.metagraph(fields | ({"owner_hotkey": self.owner} if rows else {}))

    def calls_of(self, hotkey, function):
        """The blocks and arguments of the calls that succeeded."""
        return [(n, args) for n, by, name, args in self.calls if (by, name) == (hotkey, function)]

    def accept(self, data, delay=0):
        """Check an extrinsic's signature, life and nonce, as a node's pool does."""
        if any(pending.data == data for pending in self.pool):
            raise PoolError(1013, "Transaction Already Imported")
        codec = self.runtime.codec
        extrinsic = codec.decode_extrinsic(bytes.fromhex(data[2:]), True)
        (period, phase), signer = extrinsic["era"], extrinsic["address"]
        birth = self.head - (self.head - phase) % period
        call, tail = extrinsic["call"], bytes.fromhex(data[2:])
        size = next(n for n in range(3, len(tail)) if _hash(tail[-n:]) == call["call_hash"])
        payload = codec.signature_payload(
            tail[-size:],
            era={"period": period, "current": birth},
            nonce=extrinsic["nonce"],
            tip=0,
            tip_asset_id=None,
            genesis_hash=bytes.fromhex(block_hash(0)[2:]),
            era_block_hash=bytes.fromhex(block_hash(birth)[2:]),
            metadata_hash=None,
        )
        signature = bytes.fromhex(extrinsic["signature"]["Sr25519"][2:])
        if not Keypair(ss58_address=signer).verify(bytes(payload), signature):
            raise PoolError(1010, "Invalid Transaction: Transaction has a bad signature")
        if extrinsic["nonce"] < self.next_nonce(signer):
            raise PoolError(1010, "Invalid Transaction: Transaction is outdated")
        self.pool.append(Pending(data, extrinsic, self.head + 1 + delay, birth + period))
        return self.pool[-1]

    def next_nonce(self, hotkey):
        return self.nonces[hotkey] + sum(p.extrinsic["address"] == hotkey for p in self.pool)

    def make_block(self):
        with self.lock:
            number, due = self.head + 1, []
            for pending in list(self.pool):
                signer = pending.extrinsic["address"]
                if number >= pending.expiry:
                    self.pool.remove(pending)
                elif (
                    number >= pending.earliest and pending.extrinsic["nonce"] == self.nonces[signer]
                ):
                    self.pool.remove(pending)
                    self.nonces[signer] += 1
                    due.append(pending)
            events = b"".join(
                self.runtime.outcome(index, self._dispatch(number, pending.extrinsic))
                for index, pending in enumerate(due)
            )
            self._storage[self.runtime.key("System", "Events")] = (
                f"0x{4 * len(due):02x}{events.hex()}"
            )
            self.put("Timestamp", "Now", [], 1000 * self.time_of(number))
            extrinsics = [pending.data for pending in due]
            self.blocks[number] = Block(dict(self._storage), dict(self._neurons), extrinsics)
            self.head = number
            for announce in self.on_block:
                announce()
        for pending in due:
            for notify in pending.watchers:
                notify({"inBlock": block_hash(number)})

    def _dispatch(self, number, extrinsic):
        hotkey, call = extrinsic["address"], extrinsic["call"]
        args = {arg["name"]: arg["value"] for arg in call["call_args"]}
        uid = next(uid for uid, (key, _) in self._neurons.items() if key == hotkey)
        if call["call_function"] == "set_commitment":
            size = sum(int(kind[3:]) for entry in args["info"]["fields"] for kind in entry)
            account = hotkey, (number - FIRST_BLOCK) // TEMPO
            if self._spent[account] + max(100, size) > self.commit_budget:
                return "Commitments", "SpaceLimitExceeded"
            self._spent[account] += max(100, size)
            record = {"deposit": 0, "block": number, "info": args["info"]}
            self.put("Commitments", "CommitmentOf", [args["netuid"], hotkey], record)
        else:
            self._last_update[uid] = number
            self._touch()
            if call["call_function"] == "set_mechanism_weights":
                pairs = list(zip(args["dests"], args["weights"], strict=True))
                self.put("SubtensorModule", "Weights", [args["netuid"], uid], pairs)
        self.calls.append((number, hotkey, call["call_function"], args))
        return None

    def _touch(self):
        self.set(LastUpdate=[self._last_update[uid] for uid in sorted(self._neurons)])


def _hash(data):
    return "0x" + blake2b(data, digest_size=32).hexdigest()
