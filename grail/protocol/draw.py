"""The seeded draw: token = argmax over j of logit_j / T + Gumbel(hash(seed, position, j)).

The hash is MurmurHash3_x86_32 of LE64(seed) + LE32(position) + LE32(j), which SGLang and vLLM
compute natively. Hashes are held as int32 bit patterns, since torch has little uint32 arithmetic.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor

from grail.protocol.episode import Noise

_TWO_32 = 2.0**32
_SIGN_BIT = -(2**31)


def _int32(value: int) -> int:
    return value - 2**32 if value >= 2**31 else value


def _shift_right(x: Tensor, bits: int) -> Tensor:
    return (x >> bits).bitwise_and_((1 << (32 - bits)) - 1)


def _rotate(x: Tensor, bits: int) -> Tensor:
    return (x << bits) | _shift_right(x, 32 - bits)


def _scramble(word: Tensor) -> Tensor:
    return _rotate(word * _int32(0xCC9E2D51), 15) * 0x1B873593


def row_states(seeds: Tensor, positions: Tensor) -> Tensor:
    """Hash each row's seed and position, ready for a token id: [rows] int64 twice -> int32."""
    state = torch.zeros_like(seeds, dtype=torch.int32)
    for word in (seeds, seeds >> 32, positions):
        state = _rotate(state ^ _scramble(word.to(torch.int32)), 13) * 5 + _int32(0xE6546B64)
    return _rotate(state, 13)


@lru_cache(maxsize=8)
def token_states(vocabulary: int, device: torch.device) -> Tensor:
    """Return each token id's share of the hash, rotated once: rotation distributes over xor."""
    return _rotate(_scramble(torch.arange(vocabulary, dtype=torch.int32, device=device)), 13)


def noise_keys(rows: Tensor, tokens: Tensor, noise: Noise) -> Tensor:
    """Broadcast row and token states to int32 keys that are ordered as their noise is."""
    h = (rows ^ tokens).mul_(5).add_(_int32(0xE6546B64)).bitwise_xor_(16)
    h.bitwise_xor_(_shift_right(h, 16)).mul_(_int32(0x85EBCA6B))
    h.bitwise_xor_(_shift_right(h, 13)).mul_(_int32(0xC2B2AE35))
    h.bitwise_xor_(_shift_right(h, 16))
    # vLLM uses 1 - u where SGLang uses u: the same bits, inverted.
    return h.bitwise_xor_(_SIGN_BIT if noise == "sglang" else ~_SIGN_BIT)


def gumbel(keys: Tensor, noise: Noise) -> Tensor:
    """Return the float64 noise of each key, between -3.2 and 22.9."""
    rank = keys.double() + 2.0**31
    if noise == "sglang":
        # Rank 0 has noise -inf. Half a rank keeps margins finite and changes no real draw.
        log_u = (rank.clamp_(min=0.5) / (_TWO_32 - 1)).log_().clamp_(max=-1 / _TWO_32)
    else:
        log_u = ((rank + 0.5) / _TWO_32).log_()
    return log_u.neg_().log_().neg_()


def gumbel_bound(keys: Tensor) -> Tensor:
    """Return an fp32 upper bound on either noise, for one logarithm: -log(u) >= 1 - u."""
    tails = (keys ^ ~_SIGN_BIT).view(torch.uint32).float()
    return torch.sub(math.log(_TWO_32) + 1e-4, tails.log_())


def token_noise(seeds: Tensor, positions: Tensor, vocabulary: int, noise: Noise) -> Tensor:
    """Return every token's noise, [rows, vocabulary], by the definition and with no shortcut."""
    tokens = token_states(vocabulary, seeds.device)
    return gumbel(noise_keys(row_states(seeds, positions)[:, None], tokens, noise), noise)


def draw_position(prompt_length: int, index: int) -> int:
    """Return the position hashed for completion token `index`: that of the token before it."""
    return prompt_length + index - 1
