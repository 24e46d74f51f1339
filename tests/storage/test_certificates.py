"""A company's certificate authority, wherever the Hub's own client would find it."""

import ssl
import subprocess

import pytest

from hotslice.errors import HotsliceError
from hotslice.storage.location import Location
from hotslice.storage.opening import open_source
from testbed.messages import Response
from testbed.server import HOST, Network, Server

VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


@pytest.fixture
def read_file(tmp_path, monkeypatch):
    """Reads from a server whose authority, in trusted/ca.pem, has no keyUsage extension."""
    (tmp_path / "trusted").mkdir()
    (tmp_path / "extensions").write_text(f"subjectAltName=IP:{HOST}")
    key = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
    for command in (
        f"req -x509 {key} -subj /CN=company -keyout ca.key -out trusted/ca.pem",
        f"req {key} -subj /CN=server -keyout server.key -out server.csr",
        "x509 -req -in server.csr -CA trusted/ca.pem -CAkey ca.key -extfile extensions -out server",
        "rehash trusted",
    ):
        subprocess.run(["openssl", *command.split()], cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "server", tmp_path / "server.key")
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("no_proxy", HOST)
    server = Server("static", lambda _: Response(200, body=b"content"), Network(), context)
    yield lambda: open_source(Location("url", server.url)).read_file("file", 9)
    server.stop()


@pytest.mark.parametrize("variable", VARIABLES)
def test_each_variable_adds_an_authority(read_file, tmp_path, monkeypatch, variable):
    path = "trusted" if variable == "SSL_CERT_DIR" else "trusted/ca.pem"
    monkeypatch.setenv(variable, str(tmp_path / path))
    assert read_file() == b"content"


def test_the_systems_trust_store_is_loaded(read_file, tmp_path, monkeypatch):
    def load_test_store(context):
        context.load_verify_locations(tmp_path / "trusted/ca.pem")

    monkeypatch.setattr(ssl.SSLContext, "set_default_verify_paths", load_test_store)
    assert read_file() == b"content"


def test_the_refusal_gives_the_reason_from_openssl(read_file):
    with pytest.raises(HotsliceError, match="unable to get local issuer certificate"):
        read_file()
