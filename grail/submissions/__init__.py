"""What a miner stores for a window, in the format that the revision names."""

from grail.submissions.manifest import Manifest
from grail.submissions.proved import ProvedManifest
from grail.submissions.tokens import TokenManifest

FORMATS: dict[int, type[Manifest]] = {1: ProvedManifest, 2: TokenManifest}


def parse_manifest(body: bytes) -> Manifest:
    """Parse a manifest of any format, where no policy says which to expect."""
    return FORMATS.get(TokenManifest.format_of(body), TokenManifest).parse(body)
