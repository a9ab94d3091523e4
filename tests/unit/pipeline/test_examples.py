from pathlib import Path

import pytest

from strata.pipeline import Config

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.parametrize("name", ["flash-next-12gb.toml", "flash-next-24gb.toml"])
def test_an_example_is_a_valid_config_that_names_hub_ids(name):
    model = Config.load(EXAMPLES / name).model
    assert not model.source.startswith("/") and not model.mtp.startswith("/")
    assert model.kv_resident < model.context


def test_the_example_for_a_model_larger_than_ram_is_a_valid_config():
    assert Config.load(EXAMPLES / "glm-5.3-flash-16gb.toml").memory.experts == "auto"
