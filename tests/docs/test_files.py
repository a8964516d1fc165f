"""Each file that the manual shows, given to its real reader."""

import json
import tomllib

import pytest
import yaml

from evenhand.cli.files.role_file import read_role_file
from evenhand.cli.files.shard_file import read_shard_file
from evenhand.client import read_config
from evenhand.frameworks.jobs.job_file import read_job_file
from tests.docs.manual import blocks

READERS = {"roles": read_role_file, "shard": read_shard_file, "command": read_job_file, "token": read_config}
# That of another program, which tests/mesos/ runs.
FOREIGN = {"docs/reference/mesos-api.md": {"master"}}


@pytest.mark.parametrize("block", blocks("toml"), ids=str)
def test_toml_is_read(block, tmp_path):
    text = block.text.replace("eh1_...", "eh1_" + "0" * 64).replace("sha256:...", "sha256:" + "0" * 64)
    keys = tomllib.loads(text).keys()
    if keys != FOREIGN.get(block.page):
        (key,) = keys & READERS.keys()
        (tmp_path / "file.toml").write_text(text)
        assert READERS[key](tmp_path / "file.toml")


@pytest.mark.parametrize("block", blocks("json", "yaml"), ids=str)
def test_json_and_yaml_are_well_formed(block):
    assert (json.loads if block.language == "json" else yaml.safe_load)(block.text)
