from tests.storage.download_fixture import dead_url, download_fixture, tls_download_fixture  # noqa: F401
