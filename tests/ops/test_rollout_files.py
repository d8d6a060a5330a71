import pytest

from grail.ops.rollout_files import rollout_writer


@pytest.mark.parametrize(("name", "warns"), [("x.CSV", True), ("x.parquet", False), ("x", False)])
def test_a_suffix_of_another_format_gets_parquet_and_a_warning(tmp_path, caplog, name, warns):
    with rollout_writer(tmp_path / name):
        pass
    assert (tmp_path / name).read_bytes().startswith(b"PAR1")
    assert ("will hold Parquet" in caplog.text) == warns
