import pytest

from evenhand.cli.files.shard_file import read_shard_file
from evenhand.model import EvenhandError, ShardMode, ShardSpec
from tests.model.refusals import refusal

SAMPLE = """[[shard]]
name = "interactive"
roles = ["notebooks"]        # subtrees
utilization = [0.0, 0.6]
prefer_warm = true
min_agents = 2
max_agents = 10
mode = "hard"

[[shard]]
name = "entassé"
frameworks = ["etl"]
utilization = [0.7, 1]
mode = "soft"
"""
A = "[[shard]]\nname = 'a'\n"


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    file = tmp_path / "shards.toml"
    file.write_text(SAMPLE, encoding=encoding, newline=newline)
    assert read_shard_file(file) == [
        ShardSpec("interactive", ["notebooks"], (), (0, 0.6), True, 2, 10),
        ShardSpec("entassé", frameworks=["etl"], utilization=(0.7, 1), mode=ShardMode.SOFT),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version = 2", "version: is 2"),
        ("[[shards]]\nname = 'a'", "shards: is not a known key here: start each shard with a line [[shard]]"),
        ("name = 'a'", "name: is not a known key here: move it below"),
        ("[shard]\nname = 'a'", "with two brackets"),
        ("shard = [1]", "shard: must be a list of tables"),
        (A + "[[shard]]\nroles = ['x']", "shard number 2: name: is missing"),
        ("[[shard]]\nname = 7", "shard number 1: name: must be text"),
        (A + "utilisation = [0, 1]", "shard 'a': utilisation: is not a known key: did you mean utilization?"),
        (A + "utilization = [0, 60]", "utilization: must be fractions from 0 to 1 (0.6 is 60%), not 60"),
        (A + "utilization = [0, nan]", "utilization: must be fractions"),
        (A + "utilization = [0.6, 0.5]", "utilization: starts at 0.6, which is above"),
        (A + "utilization = 0.6", "utilization: must be two numbers"),
        (A + "utilization = [0,0, 0,6]", "utilization: must be two numbers"),
        (A + "roles = 'eng'", "roles: must be a list, such as ['eng']"),
        (A + "roles = ['eng', 'a b']", "roles[1]: 'a b' is not a role"),
        (A + "frameworks = {etl = 1}", "frameworks: must be a list"),
        (A + "prefer_warm = 1", "prefer_warm: must be true or false"),
        (A + "min_agents = '2'", "min_agents: must be a whole number without quotes"),
        (A + "max_agents = true", "max_agents: must be a whole number"),
        (A + "max_agents = -1", "max_agents: must be a whole number from 0"),
        (A + "min_agents = 3\nmax_agents = 2", "min_agents: is 3, which is above max_agents of 2"),
        (A + "mode = ['soft']", 'mode: must be "hard" or "soft"'),
        (A + A, "name: two shards are named 'a'"),
        (A + "roles = ['x']\n[[shard]]\nname = 'b'\nroles = ['x']", "roles: 'x' is listed by both 'a' and 'b'"),
        ("".join(f"[[shard]]\nname = 's{number}'\n" for number in range(257)), "the maximum is 256"),
    ],
    ids=lambda text: text[-30:],
)
def test_a_wrong_file_is_refused_with_file_key_and_cause(tmp_path, text, message):
    file = tmp_path / "shards.toml"
    file.write_text(text)
    error = str(refusal(read_shard_file, file))
    assert error.startswith(str(file)) and message in error


def test_an_empty_file_is_not_taken_for_a_wish_to_remove_every_shard(tmp_path):
    (tmp_path / "shards.toml").write_text("version = 1\n")
    with pytest.raises(EvenhandError, match=r"remove all with shard = \[\] and --prune"):
        read_shard_file(tmp_path / "shards.toml")
