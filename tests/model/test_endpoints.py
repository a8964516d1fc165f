import pytest

from evenhand.model import Endpoint, FrameworkSpec
from tests.model.refusals import refusal

CERTIFICATE = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"
FINE = {"service": "shop.v1.Orders", "address": "shop:7000", "certificate": CERTIFICATE}


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("service", name) for name in ("", "shop/Orders", "shop..Orders", None)),
        *(("address", address) for address in ("shop", "shop:0", "shop:65536", "unix:/run/shop", 7000)),
        *(("certificate", text) for text in ("", CERTIFICATE.encode(), CERTIFICATE + "\n" * 20_000)),
    ],
)
def test_a_wrong_endpoint_is_refused_by_field(field, value):
    assert refusal(Endpoint, **FINE | {field: value}).field == field


def test_a_key_beside_the_certificate_is_neither_published_nor_echoed():
    key = CERTIFICATE.replace("CERTIFICATE", "PRIVATE KEY").replace("AAAA", "secret")
    assert "secret" not in str(refusal(Endpoint, **FINE | {"certificate": key + CERTIFICATE}))


def test_a_framework_takes_only_an_endpoint_as_one():
    assert refusal(FrameworkSpec, "f", endpoint="shop:7000").field == "endpoint"
