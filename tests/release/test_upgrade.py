"""A released node says what to do about a checkpoint of revision 2."""

from tests.support.net import Net
from tests.support.training import write_custom_data

OPEN = """
import sys
from grail.checkpoint.manifest import CheckpointManifest
from grail.protocol.errors import UnknownRevisionError

try:
    CheckpointManifest.open(open("manifest.json", "rb").read(), sys.argv[1], int(sys.argv[2]))
except UnknownRevisionError as error:
    open("said", "w").write(str(error))
"""


def test_a_released_node_says_upgrade(released, tiny, tmp_path):
    data = str(write_custom_data(tmp_path))
    net = Net(tmp_path, tiny, None, revision=2, env_id="custom", env_data=data)
    newest = next(iter(net.feed(net.owner).own()))
    (tmp_path / "manifest.json").write_bytes(newest.signed_manifest)
    released.python("-c", OPEN, net.address("trainer"), str(newest.link.window), cwd=tmp_path)
    assert "upgrade" in (tmp_path / "said").read_text()
