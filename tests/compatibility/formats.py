"""Every stored format with the version that the code writes, and the fixtures that earlier code wrote."""

import json
import shutil
from pathlib import Path

from evenhand.agent import archive, record_store, supervisor, work_dir
from evenhand.cli.files import role_file, shard_file
from evenhand.cli.serving import joining, remembered
from evenhand.client import config
from evenhand.frameworks.jobs import job_file, storage
from evenhand.local import last_run
from evenhand.master.core import stored
from evenhand.simulator.inputs import own_format
from evenhand.store import backup, records

STORED = Path(__file__).with_name("stored")

VERSIONS = {
    "SQLite and etcd stores": records.FORMAT_VERSION,
    "master's records": stored.VERSION,
    "jobs' records": storage.FORMAT_VERSION,
    "backup file": backup.BACKUP_VERSION,
    "agent's folder": work_dir.IDENTITY_VERSION,
    "agent's task record": record_store.VERSION,
    "agent's term": record_store._TERM_VERSION,
    "supervisor's status and output": supervisor.VERSION,
    "agent's archive": archive.VERSION,
    "join.json": joining._VERSION,
    "remembered settings": remembered.VERSION,
    "local.json": last_run._VERSION,
    "client.toml": config._VERSION,
    "role file": role_file.VERSION,
    "shard file": shard_file.VERSION,
    "job file": job_file.VERSION,
    "workload CSV": own_format.VERSION,
}


def fixtures():
    return sorted(folder for folder in STORED.iterdir() if folder.is_dir())


def facts_of(fixture):
    """Its versions, and what was drawn at random as it was made: ids, tokens and the CA's fingerprint."""
    return json.loads((fixture / "facts.json").read_text())


def copy_files(source, target):
    """As a checkout has them: no modes, times, sockets or empty folders."""
    for file in source.rglob("*"):
        if file.is_file():
            copy = target / file.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
