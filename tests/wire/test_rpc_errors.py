import contextlib

import grpc
import pytest

from evenhand.model import ErrorCode, EvenhandError
from evenhand.wire.channels import open_channel, server_options
from evenhand.wire.rpc_errors import read_status, write_status


@contextlib.asynccontextmanager
async def server_that_aborts(*status):
    async def abort(request, context):
        await context.abort(*status)

    server = grpc.aio.server(options=server_options(20))
    handlers = {"Call": grpc.unary_unary_rpc_method_handler(abort)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test", handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        await server.stop(None)


async def received(*status):
    async with server_that_aborts(*status) as address, open_channel(address) as channel:
        with pytest.raises(grpc.aio.AioRpcError) as caught:
            await channel.unary_unary("/test/Call")(b"")
    return read_status(caught.value, address)


@pytest.mark.parametrize("code", ErrorCode)
async def test_an_error_crosses_a_real_call(code):
    error = await received(*write_status(EvenhandError(code, "trop élevé", "limit.cpus")))
    assert (error.code, error.message, error.field) == (code, "trop élevé", "limit.cpus")


async def test_a_call_that_an_older_master_lacks_names_the_cure():
    assert "upgrade Evenhand there" in (await received(grpc.StatusCode.UNIMPLEMENTED, "Method not found!")).message


async def test_a_long_message_is_cut_and_not_lost():
    error = await received(*write_status(EvenhandError(ErrorCode.CONFLICT, "日" * 50_000, "limit")))
    assert (error.code, set(error.message), error.field) == (ErrorCode.CONFLICT, {"日"}, "limit")


@pytest.mark.parametrize(
    ("status", "code"),
    [
        (grpc.StatusCode.UNAVAILABLE, ErrorCode.UNAVAILABLE),
        (grpc.StatusCode.RESOURCE_EXHAUSTED, ErrorCode.OVERLOADED),
        (grpc.StatusCode.UNIMPLEMENTED, ErrorCode.INTERNAL),
    ],
)
async def test_a_bare_status_gets_a_code_and_names_the_address(status, code):
    error = await received(status, "no")
    assert error.code is code
    assert "127.0.0.1:" in error.message
