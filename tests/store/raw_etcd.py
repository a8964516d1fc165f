"""Looking at and tampering with etcd, without the store."""

from base64 import b64decode, b64encode


class RawEtcd:
    def __init__(self, server, url):
        self._member = server.members[0]
        self._root = f"/{url.rpartition('/')[2]}/"

    def _key(self, name):
        return b64encode(f"{self._root}{name}".encode()).decode()

    def entries(self):
        found = self._member.call("kv/range", {"key": self._key(""), "range_end": self._key("~")}).get("kvs", [])
        return {b64decode(entry["key"]).decode().removeprefix(self._root): entry for entry in found}

    def get(self, name):
        return b64decode(self.entries()[name]["value"])

    def put(self, name, value):
        self._member.call("kv/put", {"key": self._key(name), "value": b64encode(value).decode()})

    def delete(self, name):
        self._member.call("kv/deleterange", {"key": self._key(name)})

    def revision(self):
        return int(self._member.call("kv/range", {"key": self._key("")})["header"]["revision"])

    def compact(self):
        self._member.call("kv/compaction", {"revision": self.revision(), "physical": True})

    def set_full(self, is_full):
        member_id = self._member.call("maintenance/status", {})["header"]["member_id"]
        action = "ACTIVATE" if is_full else "DEACTIVATE"
        self._member.call("maintenance/alarm", {"action": action, "alarm": "NOSPACE", "memberID": member_id})
