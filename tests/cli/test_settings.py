import json
import re
from pathlib import Path

import bittensor
import pytest

from grail.cli.settings import LocalnetSettings, Settings, load_settings
from grail.config import variable_name
from grail.network.config import NetworkConfig
from grail.protocol.errors import ConfigError
from tests.support.commands import grail

ROOT = Path(__file__).parents[2]
SECRET = "s3cret/Key+1"
CLEAN = {
    "NETUID": "81",
    "BT_NETWORK": "test",
    "BT_CHAIN_ENDPOINT": f"wss://node.example/{SECRET}",
    "R2_ACCOUNT_ID": "ab" * 16,
    "R2_WRITE_SECRET_ACCESS_KEY": SECRET,
    "R2_FORCE_PATH_STYLE": "true",
    "R2_REGION": "",
}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return Path(name)


def test_flag_beats_environment_beats_dotenv_beats_toml(monkeypatch):
    config = write("grail.toml", 'wallet_hot = "toml"')
    assert load_settings(Settings, config).wallet_hot == "toml"
    write(".env", "BT_WALLET_HOT=dotenv")
    assert load_settings(Settings, config).wallet_hot == "dotenv"
    monkeypatch.setenv("BT_WALLET_HOT", "environment")
    assert load_settings(Settings, config, wallet_hot=None).wallet_hot == "environment"
    assert load_settings(Settings, config, wallet_hot="flag").wallet_hot == "flag"


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbfGRAIL_DEVICE=cpu\r\n\r\nGRAIL_THREADS=3\r\n",
        "GRAIL_DEVICE=cpu\r\nGRAIL_THREADS=3".encode("utf-16"),
        "export GRAIL_DEVICE = 'CPU'  # no GPU\ngrail_threads=\"3\"\nGRAIL_DTYPE=\nOTHER=x",
    ],
)
def test_a_dotenv_as_people_save_it(content):
    write(".env", content)
    assert load_settings(Settings, None) == Settings(device="cpu", threads=3)


def dotenv(line="{}={}\n"):
    return "".join(line.format(name, value) for name, value in CLEAN.items())


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + dotenv(),
        dotenv("{}={}\r\n"),
        dotenv("export {}={}\n"),
        dotenv('{}="{}"\n'),
        dotenv("{}=' {} '\n"),
        dotenv("  {} = {}  \n\n"),
        dotenv("{}={} # why\n"),
        dotenv('\texport {} = "{}"\t# it\'s so\r\n'),
        dotenv().replace("NETUID", "BT_NETUID"),
    ],
    ids=range(9),
)
def test_the_networks_variables_as_people_type_them(content):
    write(".env", dotenv())
    clean = load_settings(Settings, None)
    assert (clean.netuid, clean.r2_write_secret_access_key.get_secret_value()) == (81, SECRET)
    write(".env", content)
    assert load_settings(Settings, None) == clean


@pytest.mark.parametrize(
    "line",
    [
        "BT_CHAIN_ENDPOINT=https://node.example/{}",
        "BT_CHAIN_ENDPOINT=wss://node.example:{}",
        "BT_NETWORK=wss://node.example/{}",
        "R2_ACCOUNT_ID={}",
        "R2_WRITE_SECRET_ACCESS_KEY={} x",
        "R2_WRITE_SECRET_ACCESS_KEY {}",
        "NETUID=1\nBT_NETUID={}",
    ],
)
def test_an_error_never_quotes_a_value(line):
    write(".env", line.format(SECRET))
    with pytest.raises(ConfigError) as error:
        load_settings(Settings, None)
    assert "s3cret" not in str(error.value)


def test_config_shows_each_source_and_no_secret(tmp_path, monkeypatch):
    write(".env", dotenv())
    monkeypatch.setenv("NETUID", "5")
    text, as_json = (
        grail("config", "miner", "--hotkey", "h", *flags, cwd=tmp_path).stdout
        for flags in ([], ["--json"])
    )
    rows = json.loads(as_json)
    assert rows["NETUID"] == {"value": "5", "source": "in the environment"}
    assert rows["R2_WRITE_SECRET_ACCESS_KEY"] == {"value": "********", "source": "in .env"}
    assert rows["BT_WALLET_HOT"]["source"] == "on the command line"
    assert rows["GRAIL_MINER_SAFETY_BLOCKS"]["source"] == "by default"
    assert "GRAIL_TRAINER_LR" not in rows and "NETUID=5 " in text
    assert "s3cret" not in text + as_json


def test_a_local_node_inherits_nothing_of_the_live_network():
    write(".env", dotenv())
    settings = load_settings(LocalnetSettings, None)
    assert not settings.model_dump().keys() & NetworkConfig.model_fields.keys()
    assert "s3cret" not in repr(settings)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("grail.toml", "trainer_rl = 1", "unknown setting 'trainer_rl'.*did you mean trainer_lr"),
        ("grail.toml", "threads = ", "not valid TOML"),
        ("grail.toml", "threads = 0", "GRAIL_THREADS.*in grail.toml"),
        ("grail.toml", b"\xff\xff", "UTF-8"),
        ("grail.toml", "#" * 2**21, "over 1,048,576 bytes"),
        (".env", "GRAIL_TRAINER_LR=nan", r"GRAIL_TRAINER_LR.*in \.env"),
        (".env", "A=1\n\nGRAIL_DEVICE cpu", "line 3"),
    ],
    ids=range(7),
)
def test_bad_settings_are_named_with_their_source(name, content, message):
    path = write(name, content)
    with pytest.raises(ConfigError, match=message):
        load_settings(Settings, path if name != ".env" else None)


def test_an_unknown_variable_gets_the_nearest_name(monkeypatch, caplog):
    monkeypatch.setenv("GRAIL_DEVISE", "cpu")
    load_settings(Settings, None)
    assert "did you mean GRAIL_DEVICE" in caplog.text
    with pytest.raises(ConfigError, match="unknown setting GRAIL_DEVISE: did you mean"):
        load_settings(LocalnetSettings, None)


def test_the_example_loads_with_every_line_switched_on(caplog):
    write(".env", re.sub(r"(?m)^# ?(?=[A-Z0-9_]+=)", "", (ROOT / ".env.example").read_text()))
    assert load_settings(Settings, None).train_model_id
    assert not caplog.text


@pytest.mark.parametrize(
    "name", ["BT_NETWROK", "BT_SUBTENSOR_NETWORK", "NETWORK", "B_NETWORK", "GRAIL_NETWORK"]
)
def test_a_mistyped_network_is_not_silently_mainnet(name, caplog):
    write(".env", f"{name}=test")
    load_settings(Settings, None)
    assert f"unknown setting {name}: did you mean BT_NETWORK?" in caplog.text


def test_nor_is_an_empty_one(caplog):
    write(".env", "BT_NETWORK=")
    assert load_settings(Settings, None).network == "finney" and "mainnet" in caplog.text


def test_other_programs_variables_get_no_warning(monkeypatch, caplog):
    sdk = "".join(path.read_text() for path in Path(bittensor.__file__).parent.rglob("*.py"))
    theirs = set(re.findall(r'"(BT_[A-Z_]+)', sdk)) - set(map(variable_name, Settings.model_fields))
    assert "BT_WALLET_HOTKEY" in theirs
    write(".env", "".join(f"{name}=x\n" for name in [*theirs, "HF_TOKEN", "WANDB_API_KEY"]))
    monkeypatch.setenv("NETWORK", "host")
    load_settings(Settings, None)
    assert not caplog.text
    monkeypatch.setenv("BT_WALET_HOT", SECRET)
    load_settings(Settings, None)
    assert "did you mean BT_WALLET_HOT" in caplog.text and SECRET not in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "where"),
    [
        (".env", "BT_NETWORK=test\n\n# mainnet\nBT_NETWORK=finney", "on lines 1 and 4 of .env"),
        (".env", "BT_NETWORK=test\nBT_NETWORK=", "on lines 1 and 2 of .env"),
        ("a.toml", 'network = "test"\nBT_NETWORK = "finney"', "as network and BT_NETWORK"),
    ],
)
def test_a_key_given_twice_is_named_and_the_last_counts(name, content, where, caplog):
    path = write(name, content)
    assert load_settings(Settings, path if name != ".env" else None).network == "finney"
    assert "given twice" in caplog.text and where in caplog.text


def test_only_a_switch_can_be_true():
    switches = set()
    for field in Settings.model_fields:
        for value in ("[true]", "true"):
            try:
                settings = load_settings(Settings, write("a.toml", f"{field} = {value}"))
            except ConfigError as error:
                assert f"bad value for {field} " in str(error)
            else:
                assert getattr(settings, field) is True
                switches.add(field)
    assert {"prune", "use_drand"} <= switches and "trainer_lr" not in switches
