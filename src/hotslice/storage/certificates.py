"""The certificate authorities that HTTPS connections trust."""

import os
import ssl
import sys
from collections.abc import Sequence
from pathlib import Path

import requests

from hotslice.errors import HotsliceError
from hotslice.storage.sockets import BulkTLSSocket

_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


def create_ssl_context(extra_bundles: Sequence[str] = ()) -> ssl.SSLContext:
    """Trust what `hf download` trusts, and also the bundles that requests and curl are given.

    Like curl, it does not set VERIFY_X509_STRICT, which rejects company CAs that lack keyUsage.
    """
    bundles = {name: path for name in _VARIABLES if (path := os.environ.get(name))}
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not bundles.keys() & {"SSL_CERT_FILE", "SSL_CERT_DIR"}:
        if sys.platform == "darwin":  # OpenSSL cannot read the keychain.
            import truststore

            context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.set_default_verify_paths()
        bundles["certifi"] = requests.utils.DEFAULT_CA_BUNDLE_PATH
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.sslsocket_class = BulkTLSSocket
    if directories := bundles.pop("SSL_CERT_DIR", None):
        context.load_verify_locations(capath=directories)  # It may be a list, like PATH.
    variables = {path: name for name, path in bundles.items()}
    for path, name in (dict.fromkeys(extra_bundles, "AWS_CA_BUNDLE") | variables).items():
        try:
            context.load_verify_locations(*((None, path) if Path(path).is_dir() else (path,)))
        except OSError:
            raise HotsliceError(f"There are no certificates at {path}. Correct {name}.") from None
    return context
