"""Settings of the live network. `model_dump` leaves them out, so no local node inherits them."""

import re
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, SecretStr

from grail.config import AnyCase, Config, Listed, setting

_NETWORKS = ("finney", "test", "archive", "devnet", "local")


def _live(default: object, meaning: str, **limits: Any) -> Any:
    return setting(default, meaning, exclude=True, **limits)


def _url(*schemes: str) -> AfterValidator:
    def check(url: SecretStr) -> SecretStr:
        try:
            parts = urlsplit(text := url.get_secret_value())
            valid = parts.scheme in schemes and parts.hostname and parts.port != 0
        except ValueError:  # whose message would quote the URL
            valid = False
        if not valid or not re.fullmatch(r"[!-~]+", text):
            raise ValueError(
                f"must be a URL that starts with {'// or '.join(s + ':' for s in schemes)}//"
            )
        return url

    return AfterValidator(check)


def _matching(pattern: str, what: str) -> AfterValidator:
    def check(value: str | SecretStr) -> str | SecretStr:
        if not re.fullmatch(pattern, value if isinstance(value, str) else value.get_secret_value()):
            raise ValueError(f"must be {what}")
        return value

    return AfterValidator(check)


# A provider's URL often holds an API key.
_Secret = Annotated[SecretStr, BeforeValidator(lambda v: v.strip() if isinstance(v, str) else v)]
_NodeUrl = Annotated[_Secret, _url("wss", "ws")]
_WebUrl = Annotated[_Secret, _url("https", "http")]
_Key = Annotated[_Secret, _matching(r"[!-~]+", "ASCII without spaces")]
_PublicKey = Annotated[_Secret, _matching(r"[!-~]{1,64}", "at most 64 ASCII characters, no spaces")]
_Account = Annotated[str, _matching(r"[0-9a-f]{32}", "32 hex digits"), AnyCase]
_Network = Annotated[
    str,
    _matching(
        "|".join(_NETWORKS), f"one of {', '.join(_NETWORKS)}: a URL goes in BT_CHAIN_ENDPOINT"
    ),
    AnyCase,
]


class NetworkConfig(Config):
    """The chain, the beacon and the bucket of a node on the live network."""

    netuid: int | None = _live(None, "The subnet. `BT_NETUID` works too", ge=1, lt=4096)
    network: _Network = _live("finney", "`finney` is mainnet, and `test` testnet")
    chain_endpoint: _NodeUrl | None = _live(None, "A node's URL, instead of the network's own")
    archive_endpoints: Annotated[tuple[_NodeUrl, ...], Listed] = _live(
        (), "A list of nodes that serve pruned blocks. By default, the named network's"
    )
    chain_timeout: float = _live(15, "Seconds for a read, and half a write's", ge=0.1, le=600)
    preset: Annotated[Literal["mainnet", "local"], AnyCase] = _live(
        "mainnet", "The protocol's constants. `local` suits a small test subnet. Nodes must agree"
    )
    use_drand: bool = _live(True, "Only a whole subnet of preset `local` can do without")
    drand_relays: Annotated[tuple[_WebUrl, ...], Listed] = _live(
        (), "A list. By default, drand's and Cloudflare's"
    )
    drand_public_key: str | None = _live(None, "A private beacon's. Needs preset `local`")
    r2_account_id: _Account | None = _live(None, "Cloudflare's account id, and the bucket's name")
    r2_bucket_id: Annotated[str, AnyCase] | None = _live(None, "If set, the account id again")
    r2_read_access_key_id: _PublicKey | None = _live(None, "Goes on chain. It must not write")
    r2_read_secret_access_key: _PublicKey | None = _live(None, "Goes on chain too")
    r2_write_access_key_id: _Key | None = _live(None, "Never leaves this host")
    r2_write_secret_access_key: _Key | None = _live(None, "Never leaves this host")
    r2_endpoint_url: _WebUrl | None = _live(None, "Another S3 service, with every node's bucket")
    r2_region: Annotated[str, _matching(r"[a-z0-9]+(-[a-z0-9]+)*", "a region's name")] | None = (
        _live(None, "By default `auto` on R2, and `us-east-1` elsewhere")
    )
    r2_force_path_style: bool = _live(False, "Name the bucket in the path, and never in the host")
    store_timeout: float = _live(
        20, "Seconds for a request, plus 1 for each 128 KiB that it moves", ge=0.1, le=600
    )
    stall_seconds: float = _live(
        1800, "A node without progress is unhealthy after half of these, and then exits", ge=1
    )
