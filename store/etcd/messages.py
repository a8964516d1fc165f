"""etcd's calls and messages. Only aetcd's generated classes are used: its client has one endpoint, and no paging."""

from dataclasses import dataclass
from typing import Any

from aetcd.rpc import rpc_pb2 as pb  # type: ignore[import-untyped]

Message = Any


@dataclass(frozen=True)
class Method:
    path: str
    response: Any


RANGE = Method("/etcdserverpb.KV/Range", pb.RangeResponse)
TRANSACTION = Method("/etcdserverpb.KV/Txn", pb.TxnResponse)
GRANT = Method("/etcdserverpb.Lease/LeaseGrant", pb.LeaseGrantResponse)
REVOKE = Method("/etcdserverpb.Lease/LeaseRevoke", pb.LeaseRevokeResponse)
# These two are streams both ways. A stream of one request looks the same on the wire, and needs no thread to feed it.
RENEW = Method("/etcdserverpb.Lease/LeaseKeepAlive", pb.LeaseKeepAliveResponse)
WATCH = Method("/etcdserverpb.Watch/Watch", pb.WatchResponse)


def range_request(key: bytes, end: bytes = b"", *, revision: int = 0, limit: int = 0) -> Message:
    return pb.RangeRequest(key=key, range_end=end, revision=revision, limit=limit)


def grant_request(seconds: int) -> Message:
    return pb.LeaseGrantRequest(TTL=seconds)


def renew_request(lease_id: int) -> Message:
    return pb.LeaseKeepAliveRequest(ID=lease_id)


def revoke_request(lease_id: int) -> Message:
    return pb.LeaseRevokeRequest(ID=lease_id)


def watch_request(key: bytes, revision: int) -> Message:
    return pb.WatchRequest(create_request=pb.WatchCreateRequest(key=key, start_revision=revision))


def transaction(conditions: list[Message], then: list[Message], otherwise: list[Message]) -> Message:
    return pb.TxnRequest(compare=conditions, success=then, failure=otherwise)


def get(key: bytes) -> Message:
    return pb.RequestOp(request_range=range_request(key))


def put(key: bytes, value: bytes, lease_id: int = 0) -> Message:
    return pb.RequestOp(request_put=pb.PutRequest(key=key, value=value, lease=lease_id))


def delete(key: bytes, end: bytes = b"") -> Message:
    return pb.RequestOp(request_delete_range=pb.DeleteRangeRequest(key=key, range_end=end))


def has_value(key: bytes, value: bytes) -> Message:
    return pb.Compare(key=key, target=pb.Compare.VALUE, result=pb.Compare.EQUAL, value=value)


def has_lease(key: bytes, lease_id: int) -> Message:
    return pb.Compare(key=key, target=pb.Compare.LEASE, result=pb.Compare.EQUAL, lease=lease_id)


def modified_at(key: bytes, revision: int) -> Message:
    """The condition that a key was last changed at `revision`. Revision 0 means that the key is absent."""
    return pb.Compare(key=key, target=pb.Compare.MOD, result=pb.Compare.EQUAL, mod_revision=revision)


def entries(response: Message) -> list[Message]:
    """What each of a transaction's gets found. An absent key has no value, lease or revision."""
    return [next(iter(answer.response_range.kvs), _ABSENT) for answer in response.responses]


_ABSENT = pb.RangeResponse().kvs.add()
