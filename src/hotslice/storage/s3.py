"""A checkpoint in S3. botocore finds credentials and signs URLs; the range client sends them."""

import os
import threading
from typing import Any
from urllib.parse import unquote_plus
from xml.etree import ElementTree

import requests

from hotslice.errors import HotsliceError
from hotslice.storage.credentials import redact_secrets, suppress_url_logs
from hotslice.storage.location import Location, check_file_name
from hotslice.storage.responses import NotFoundError, StaleSignatureError, check_common_status
from hotslice.storage.retry import TransientError, run_with_retries
from hotslice.storage.source import Listing, RemoteFile
from hotslice.storage.web import ResolvedFile, WebSource

try:
    import botocore.config
    import botocore.exceptions
    import botocore.session
except ImportError:
    raise HotsliceError("An s3:// location needs boto3. Install `hotslice[s3]`.") from None

SIGNATURE_LIFETIME = 3600
MAX_RESPONSE_SIZE = 20_000_000

_CREDENTIALS_REMEDY = "Check AWS_PROFILE or AWS_ACCESS_KEY_ID, AWS_REGION and AWS_ENDPOINT_URL."
_BOTO_ERRORS = (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError, ValueError)


class S3Source(WebSource):
    def __init__(self, location: Location, connections: int) -> None:
        self._bucket, _, prefix = location.address.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        self._signer: Any = None
        self._signer_lock, self._region = threading.Lock(), os.environ.get("AWS_REGION")
        self._session = botocore.session.get_session()
        try:
            ca_bundle = self._session.get_config_variable("ca_bundle")
        except _BOTO_ERRORS as error:
            raise _create_signing_error(location, error) from None
        super().__init__(location, connections, [ca_bundle] if ca_bundle else [])

    def list_files(self) -> Listing | None:
        """None if the credentials allow reading objects but not listing them."""
        listing, file_count, token = Listing(), 0, None
        while (page := self._read_page(token)) is not None:
            is_encoded = page.findtext("{*}EncodingType") == "url"
            for entry in page.iterfind("{*}Contents"):
                key = entry.findtext("{*}Key", "")
                name = (unquote_plus(key) if is_encoded else key).removeprefix(self._prefix)
                if name and not name.endswith("/"):  # Consoles mark directories by empty objects.
                    size, etag = int(entry.findtext("{*}Size", "0")), entry.findtext("{*}ETag", "")
                    listing.add_file(RemoteFile(name, size, etag.strip('"')))
                file_count += 1
            self._check_file_count(file_count)
            if not (token := page.findtext("{*}NextContinuationToken")):
                self.expected_names.update(listing.files)
                return listing
        return None

    def _read_page(self, token: str | None) -> ElementTree.Element | None:
        def read(failure_count: int) -> ElementTree.Element | None:
            parameters = {"ContinuationToken": token} if token else {}
            url = self._sign_url("list_objects_v2", Prefix=self._prefix, **parameters)
            with self._client.get(url, {}, failure_count) as response:
                if response.status_code == 403 and not token:
                    return None
                page = self._read_xml(response) if response.ok else None
            if page is None or not page.tag.endswith("ListBucketResult"):
                cause = f"the listing is invalid (status {response.status_code})"
                raise TransientError(cause, _CREDENTIALS_REMEDY, suggests_misconfiguration=True)
            return page

        return run_with_retries(f"the listing of {self.location}", self._client.backoff, read)

    def _read_xml(self, response: requests.Response) -> ElementTree.Element | None:
        try:
            return ElementTree.fromstring(
                self._client.read_body(response, MAX_RESPONSE_SIZE) or b""
            )
        except ElementTree.ParseError:
            return None

    def _check_status(self, response: requests.Response) -> None:
        status = response.status_code
        if status not in (301, 400, 403, 404) or response.is_redirect:
            return super()._check_status(response)
        # The rest of the body may quote the signature and the access key, so it is never shown.
        body = self._read_xml(response)
        code, message, region = (
            "" if body is None else redact_secrets(body.findtext(f"{{*}}{field}", ""))
            for field in ("Code", "Message", "Region")
        )
        region = response.headers.get("x-amz-bucket-region", region)
        if status in (301, 400) and region:
            with self._signer_lock:
                self._signer, self._region = None, region
            raise StaleSignatureError(
                f"the bucket is in the region {region!r:.40}",
                _CREDENTIALS_REMEDY,
                suggests_misconfiguration=True,
            )
        check_common_status(response)
        cause = f"S3 answered {status} ({code or 'no error code'})"
        if "expired" in f"{code} {message}".lower():
            remedy = "Renew the AWS credentials, and check this machine's clock."
            raise StaleSignatureError(f"{cause}: expired", remedy, suggests_misconfiguration=True)
        if code == "NoSuchBucket":
            raise HotsliceError(f"There is no bucket {self._bucket!r}. {_CREDENTIALS_REMEDY}")
        if code == "RequestTimeout":
            raise TransientError(cause)
        if status == 400 or (status == 403 and code not in ("AccessDenied", "")):
            raise HotsliceError(f"{cause} for {self.location}. {_CREDENTIALS_REMEDY}")
        if code == "NoSuchKey":
            raise NotFoundError(status, is_explicit=True)
        return None

    def _get_request_url(self, name: str) -> str:
        return self._sign_url("get_object", Key=self._prefix + check_file_name(name))

    def _resolve_file(self, name: str, failure_count: int) -> ResolvedFile:
        """Send no HEAD: the signature covers the method."""
        return ResolvedFile(self._get_request_url(name))

    def _get_stamp(self, response: requests.Response, resolved: ResolvedFile) -> str | None:
        return (super()._get_stamp(response, resolved) or "").strip('"')

    def _sign_url(self, operation: str, **parameters: str) -> str:
        try:
            with self._signer_lock, suppress_url_logs():
                self._signer = self._signer or self._create_signer()
                parameters["Bucket"] = self._bucket
                return self._signer.generate_presigned_url(
                    operation, parameters, SIGNATURE_LIFETIME
                )
        except _BOTO_ERRORS as error:
            raise _create_signing_error(self.location, error) from None

    def _create_signer(self) -> Any:
        """With no credentials, requests are anonymous, which public buckets accept."""
        version = "s3v4" if self._session.get_credentials() else botocore.UNSIGNED
        config = botocore.config.Config(signature_version=version)
        return self._session.create_client("s3", region_name=self._region, config=config)


def _create_signing_error(location: Location, error: Exception) -> HotsliceError:
    cause = redact_secrets(str(error)).rstrip(".")
    return HotsliceError(f"Cannot sign requests for {location}: {cause}. {_CREDENTIALS_REMEDY}")
