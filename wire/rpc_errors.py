"""EvenhandError as a gRPC status, and back."""

import contextlib

import grpc
from google.protobuf.message import DecodeError

from evenhand.model.errors import ErrorCode, EvenhandError, no_master
from evenhand.v1 import types_pb2
from evenhand.wire.values import codec

ERROR_METADATA_KEY = "evenhand-error-bin"
# gRPC drops a status whose metadata passes 8 KiB, and percent-encodes text at up to 12 bytes a character.
_MAX_MESSAGE_BYTES = 1500

_STATUS_CODES = {
    ErrorCode.INVALID: grpc.StatusCode.INVALID_ARGUMENT,
    ErrorCode.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    ErrorCode.OVERLOADED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    ErrorCode.UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    ErrorCode.INTERNAL: grpc.StatusCode.INTERNAL,
    ErrorCode.UNAUTHENTICATED: grpc.StatusCode.UNAUTHENTICATED,
    ErrorCode.FORBIDDEN: grpc.StatusCode.PERMISSION_DENIED,
    ErrorCode.NOT_STORED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    ErrorCode.NOT_LEADER: grpc.StatusCode.UNAVAILABLE,
    ErrorCode.DATA_LOSS: grpc.StatusCode.DATA_LOSS,
}
_UNREACHABLE = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED)


def write_status(error: EvenhandError) -> tuple[grpc.StatusCode, str, tuple[tuple[str, bytes], ...]]:
    """The arguments for a servicer context's `abort`."""
    text = error.message.encode()[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
    short = error.restated(text, error.field)
    message = codec.write(types_pb2.Error, short)
    code = _STATUS_CODES.get(error.code, grpc.StatusCode.FAILED_PRECONDITION)
    return code, str(short), ((ERROR_METADATA_KEY, message.SerializeToString()),)


def read_status(failure: grpc.aio.AioRpcError, address: str) -> EvenhandError:
    data = failure.trailing_metadata().get(ERROR_METADATA_KEY) if failure.trailing_metadata() else None
    if isinstance(data, bytes):
        with contextlib.suppress(DecodeError, EvenhandError):
            return codec.read(EvenhandError, types_pb2.Error.FromString(data))
    if failure.code() in _UNREACHABLE:
        return no_master(address)
    if failure.code() is grpc.StatusCode.RESOURCE_EXHAUSTED:
        return EvenhandError(ErrorCode.OVERLOADED, f"the master at {address} refused: {failure.details()}")
    if failure.code() is grpc.StatusCode.UNIMPLEMENTED:
        message = f"the server at {address} does not have this call: check the address, or upgrade Evenhand there"
        return EvenhandError(ErrorCode.INTERNAL, message)
    return EvenhandError(ErrorCode.INTERNAL, f"the call to {address} failed: {failure.details()}")
