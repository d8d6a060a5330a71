"""What a miner stores for a window, in the format that the revision names."""

from grail.submissions.manifest import Manifest
from grail.submissions.proved import ProvedManifest
from grail.submissions.tokens import TokenManifest

FORMATS: dict[int, type[Manifest]] = {1: ProvedManifest, 2: TokenManifest}
