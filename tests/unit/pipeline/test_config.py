import pickle
import re
from pathlib import Path

import msgspec
import pytest

from strata.pipeline import Config, InputError
from strata.pipeline.config import Device, parse_override

ROOT = Path(__file__).parents[3]
EVERY_TABLE = """
[model]
source = "ibm-granite/granite-3.1-1b-a400m-instruct"
context = 8192
kv = "f16"

[cpu]
threads = "auto"

[[device]]
backend = "cuda"
role = "primary"
expert_cache = "auto"

[planner]
pcie_share = "auto"
route_prior = 0.0

[prefill]
chunk = "auto"

[speculation]
drafter = "auto"
window = 4
min_p = 0.5

[sampling]
temperature = 0.0
max_tokens = 256

[job]
prompts = "examples/prompts.jsonl"
slots = "auto"
state_hash = false
"""


@pytest.fixture
def load(tmp_path):
    def load(text, overrides=None, encoding="utf-8"):
        path = tmp_path / "strata.toml"
        path.write_text(text, encoding=encoding)
        return Config.load(path, overrides)

    return load


def test_every_table_loads(load, tmp_path):
    config = load(EVERY_TABLE)
    assert config.model.source == "ibm-granite/granite-3.1-1b-a400m-instruct"
    assert config.device == [Device()]
    assert config.job.prompts == str(tmp_path / "examples/prompts.jsonl")
    assert pickle.loads(pickle.dumps(config)) == Config.load(config) == config


def test_the_shipped_config_names_its_prompts():
    assert Path(Config.load(ROOT / "strata.toml").job.prompts).is_file()


def test_every_key_is_documented():
    page = (ROOT / "docs/configuration.md").read_text()
    config = msgspec.to_builtins(Config(device=[Device()]))
    config["device.0"] = config.pop("device")[0]
    keys = [f"{table}.{key}" for table, keys in config.items() if isinstance(keys, dict) for key in keys]
    assert [key for key in keys if f"`{key}`" not in page] == []


def test_a_bom_and_crlf_change_nothing(load):
    assert load(EVERY_TABLE.replace("\n", "\r\n"), encoding="utf-8-sig") == load(EVERY_TABLE)


def test_utf_16_is_named(load):
    with pytest.raises(InputError, match="UTF-16"):
        load(EVERY_TABLE, encoding="utf-16")


def test_paths_follow_the_file_and_overrides_the_working_folder(load, tmp_path, monkeypatch):
    (tmp_path / "models/tiny").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "models")
    config = load('model.source = "models/tiny:Q4_0"\nplanner.profile = "p"', {"job.output": Path("out")})
    assert config.model.source == f"{tmp_path}/models/tiny:Q4_0"
    assert config.planner.profile == str(tmp_path / "p")
    assert config.job.output == str(tmp_path / "models/out")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[modle]", 'unknown key "modle"; did you mean "model"?'),
        ("model.contxt = 1", 'unknown key "model.contxt"; did you mean "model.context"?'),
        ("temperature = 1", 'did you mean "sampling.temperature"?'),
        ('speculation.mtp = "m.gguf"', 'did you mean "model.mtp"?'),
        ("planner.expert_cache = 0", 'did you mean "device.0.expert_cache"?'),
        ("cpu.zzz = 1", "the valid ones are threads, isa"),
        ("[[device]]\nbakend = 1", 'did you mean "device.0.backend"?'),
        (
            '[[device]]\nbackend = "cude"',
            'device.0.backend must be "cpu" or "cuda", not "cude"; did you mean "cuda"?',
        ),
        ("[device]", "write [[device]]"),
        ("cpu.threads = 0", 'cpu.threads must be a whole number from 1 to 1024 or "auto", not 0'),
        ("planner.pcie_share = 1.5", "planner.pcie_share must be a number from 0 to 1"),
        ("sampling.temperature = nan", "sampling.temperature must be a number"),
        ('sampling.stop = [""]', "sampling.stop must be"),
        ('job.state_hash = "yes"', "job.state_hash must be true or false"),
        ("model = 3", "model must be a table"),
        ("version = 2", "version must be 1, not 2"),
        ('[[device]]\nexpert_cache = "4 gigs"', 'such as "4GiB"'),
        ('[[device]]\nexpert_cache = "101%"', 'not "101%"'),
        ('[[device]]\nexpert_cache = "0.25"', 'not "0.25"'),
        ('[[device]]\n[[device]]\nrole = "peer"\nexpert_cache = "2"', "device.1.expert_cache must be"),
        ("[model", "not valid TOML"),
        ('[[device]]\nrole = "peer"', 'exactly one device must have role = "primary"'),
        ("[[device]]\n[[device]]", 'and 2 do; the others take "helper"'),
        ("[[device]]\nlayers = 2", "device.0.layers is only for stages"),
        ('[[device]]\n[[device]]\nrole = "stage"\nbackend = "cpu"', "stages need the primary's backend"),
        ('[[device]]\nrole = "helper"\n[[device]]', "device.0 is a helper, so it must follow"),
        ("[[device]]" + '\n[[device]]\nrole = "peer"' * 8, "device.8 is one too many"),
    ],
)
def test_a_fault_is_named(load, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(text)


@pytest.mark.parametrize(
    ("written", "size"),
    [
        ("auto", (None, None)),
        ("4GiB", (4 << 30, None)),
        ("1.5 mb", (1_500_000, None)),
        ("25%", (None, 0.25)),
        (0, (0, None)),
    ],
)
def test_cache_sizes(written, size):
    assert Config.load(overrides={"device.0.expert_cache": written}).device[0].cache_size() == size


def test_set_takes_toml_or_bare_text(load):
    assignments = ["device.0.expert_cache=25%", "cpu.threads=3", 'sampling.stop=["a=b"]', "model.source=a/b"]
    config = load(EVERY_TABLE, dict(map(parse_override, assignments)))
    assert config.device == [Device(expert_cache="25%")]
    assert (config.cpu.threads, config.sampling.stop, config.model.source) == (3, ["a=b"], "a/b")


def test_no_gpu_differs_from_no_device_listed(load):
    assert load(EVERY_TABLE, dict([parse_override("device=[]")])).device == []
    assert load("").device is None


@pytest.mark.parametrize("key", ["device.backend", "device.3.backend", "cpu.threads.x", "cpu.thread", ""])
def test_a_bad_override_key_is_refused(load, key):
    with pytest.raises(InputError, match="unknown key"):
        load(EVERY_TABLE, {key: "cpu"})


def test_overrides_leave_the_callers_values_alone():
    devices = [{"backend": "cpu"}]
    assert Config.load(overrides={"device": devices, "device.0.threads": 2}).device[0].threads == 2
    assert devices == [{"backend": "cpu"}]
