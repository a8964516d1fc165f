"""A server that is not the master, for the port of a test's own master while that is down."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc

from evenhand.master.authority import Authority, new_authority
from evenhand.model import ErrorCode, EvenhandError
from evenhand.wire.rpc_errors import write_status


def refusing(code):
    def answer(data, context):
        status, text, trailers = write_status(EvenhandError(code, "so says the impostor"))
        context.set_trailing_metadata(trailers)
        context.abort(status, text)

    return answer


class Impostor(grpc.GenericRpcHandler):
    """Takes every call. `heard` has the method, metadata and first message of each, as text."""

    def __init__(self, answer):
        self.heard = []
        self._answer = answer

    def service(self, details):
        self.heard.append(f"{details.method} {details.invocation_metadata}")

        def serve(data, context):
            self.heard.append(repr(data))
            return self._answer(data, context)

        return grpc.unary_unary_rpc_method_handler(serve)

    @property
    def challenges(self):
        return sum("ProveMaster" in each for each in self.heard)


@contextlib.contextmanager
def impostor_at(address="127.0.0.1:0", answer=refusing(ErrorCode.REMOVED), *, tls=True):  # noqa: B008
    impostor, pem = Impostor(answer), new_authority("impostor").encode()
    with ThreadPoolExecutor(8) as pool:
        server = grpc.server(pool, handlers=[impostor], options=[("grpc.so_reuseport", 0)])
        credentials = Authority(pem, pem).credentials([])
        port = server.add_secure_port(address, credentials) if tls else server.add_insecure_port(address)
        impostor.address = f"127.0.0.1:{port}"
        server.start()
        try:
            yield impostor
        finally:
            server.stop(None).wait()
