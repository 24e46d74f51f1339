"""Tokens, signatures, certificates and proxies."""

import base64
import logging
import traceback
from pathlib import Path

import pytest
from huggingface_hub import constants

from hotslice.errors import HotsliceError
from hotslice.storage.location import parse_location
from testbed import faults
from testbed.faults import always
from tests.storage.download_fixture import REPO


@pytest.fixture
def netrc(tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login user password secret\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))


def test_only_the_endpoint_sees_the_token(download_fixture, netrc, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", f" {download_fixture.hub.token}\n")
    download_fixture.hub.private, download_fixture.hub.redirect_small_files = {REPO}, True
    assert download_fixture.plan().download() == download_fixture.expected
    seen = {(request.origin, request.authorization) for request in download_fixture.hub.log}
    assert seen == {("hub", f"Bearer {download_fixture.hub.token}"), ("cdn", None)}


def test_a_plain_server_gets_the_netrc_password_and_never_the_token(
    download_fixture, netrc, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", download_fixture.hub.token)
    download_fixture.plan(download_fixture.hub.get_directory_url(REPO))
    assert {request.authorization for request in download_fixture.hub.log} == {
        "Basic dXNlcjpzZWNyZXQ="
    }


def test_a_token_file_that_is_renewed_mid_run_is_read_again(download_fixture):
    token_file = Path(constants.HF_TOKEN_PATH)
    token_file.write_text("hf_old\n")

    def renew(request):
        token_file.write_text("hf_new\n")

    download_fixture.plan().inject_fault(renew)
    download_fixture.download(1)
    sent = [request.authorization for request in download_fixture.hub.log.where(origin="hub")]
    assert sent == ["Bearer hf_old", "Bearer hf_new"]


def test_a_malformed_token_is_not_quoted(download_fixture, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret\u201d")
    with pytest.raises(HotsliceError, match="invalid characters") as error:
        download_fixture.plan()
    assert "hf_secret" not in str(error.value)


@pytest.mark.parametrize(
    "fault",
    [
        faults.reset,
        faults.cut(0),
        faults.forbidden,
        faults.redirect_loop,
        faults.status(418),
        faults.status(500, {"Not a header": "which urllib3 warns of, with the URL"}),
    ],
)
def test_no_log_or_traceback_holds_a_secret(download_fixture, monkeypatch, caplog, fault):
    monkeypatch.setenv("HF_TOKEN", download_fixture.hub.token)
    caplog.set_level(logging.DEBUG)
    download_fixture.plan().inject_fault(always(fault, origin="cdn"))
    with pytest.raises(HotsliceError) as error:
        download_fixture.download(1)
    text = caplog.text + "".join(traceback.format_exception(error.value))
    signatures = {request.target.partition("=")[2] for request in download_fixture.cdn}
    assert signatures
    assert not [secret for secret in (download_fixture.hub.token, *signatures) if secret in text]


@pytest.mark.parametrize("url", ["https://me:secret@host/m", "https://host/m?key=secret"])
def test_a_url_with_a_secret_is_refused(url):
    with pytest.raises(HotsliceError, match="password or a query") as error:
        parse_location(url)
    assert "secret" not in str(error.value)


def test_certificates(tls_download_fixture, monkeypatch):
    monkeypatch.delenv("REQUESTS_CA_BUNDLE")
    monkeypatch.delenv("CURL_CA_BUNDLE")
    assert (
        tls_download_fixture.plan().download() == tls_download_fixture.expected
    )  # by SSL_CERT_FILE
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(HotsliceError, match=r"not trusted.*REQUESTS_CA_BUNDLE"):
        tls_download_fixture.plan()
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tls_download_fixture.directory / "absent.pem"))
    with pytest.raises(HotsliceError, match=r"no certificates.*REQUESTS_CA_BUNDLE"):
        tls_download_fixture.plan()


@pytest.mark.parametrize("kind", ["download_fixture", "tls_download_fixture"])
def test_an_unreachable_proxy_names_its_variable(request, kind, dead_url, monkeypatch):
    download_fixture = request.getfixturevalue(kind)
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name)
    for name in ("http_proxy", "https_proxy"):
        monkeypatch.setenv(name, dead_url)
    with pytest.raises(HotsliceError, match="HTTPS_PROXY"):
        download_fixture.plan()
    assert not download_fixture.hub.log


def test_an_unreachable_endpoint_names_its_variable(download_fixture, dead_url, monkeypatch):
    for endpoint in (dead_url, "no-scheme"):
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        with pytest.raises(HotsliceError, match="HF_ENDPOINT"):
            download_fixture.plan()


def test_a_password_in_the_endpoint_is_sent_and_never_shown(download_fixture, monkeypatch, caplog):
    endpoint = download_fixture.hub.endpoint.replace("://", "://user:p%40ss/word@")
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    caplog.set_level(logging.DEBUG)
    download_fixture.plan()
    expected = "Basic " + base64.b64encode(b"user:p@ss/word").decode()
    seen = {(request.origin, request.authorization) for request in download_fixture.hub.log}
    assert seen == {("hub", expected), ("cdn", None)}
    echo = {"X-Error-Message": f"{expected} is overloading {endpoint}/file?Signature=abc123"}
    download_fixture.inject_fault(always(faults.status(503, echo)))
    with pytest.raises(HotsliceError, match="is overloading") as error:
        download_fixture.download(1)
    text = caplog.text + str(error.value) + download_fixture.location.get_url("file")
    assert not [secret for secret in ("ss/word", expected, "abc123") if secret in text]


@pytest.mark.parametrize("scheme", ["http", "socks5", "unknown"])
def test_a_proxys_password_is_never_shown(download_fixture, dead_url, monkeypatch, caplog, scheme):
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("http_proxy", dead_url.replace("http://", f"{scheme}://user:hunter2@"))
    caplog.set_level(logging.DEBUG)
    with pytest.raises(HotsliceError) as error:
        download_fixture.plan()
    assert "hunter2" not in caplog.text + "".join(traceback.format_exception(error.value))


def test_oidc_with_no_id_token_names_its_variable(download_fixture, monkeypatch):
    monkeypatch.setenv("HF_OIDC_RESOURCE", REPO)
    for name in ("HF_OIDC_ID_TOKEN", "GITHUB_ACTIONS"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(HotsliceError, match="unset HF_OIDC_RESOURCE"):
        download_fixture.plan()
