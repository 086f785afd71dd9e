"""The private parts of botocore with which `storage.wire` signs and sends requests of its own."""

from __future__ import annotations

import os
import ssl
import warnings
from collections.abc import Mapping
from typing import Any

from daskblas._compat import Private

_LOSS = "all S3 requests go through s3fs, which takes more CPU time"
SIGNER = Private("botocore.auth:S3SigV4Auth", _LOSS)
REQUEST = Private("botocore.awsrequest:AWSRequest", _LOSS)
TLS_CONTEXT = Private("botocore.httpsession:create_urllib3_context", _LOSS)
CERTIFICATES = Private("botocore.httpsession:get_cert_path", _LOSS)
PROXIES = Private("botocore.utils:get_environ_proxies", _LOSS)


def is_complete() -> bool:
    """Whether the other functions here can be used."""
    return all(name.value for name in (SIGNER, REQUEST, TLS_CONTEXT, CERTIFICATES, PROXIES))


def verify_and_credentials(client: Any) -> tuple[bool | str, Any]:
    """The `verify` option and the credentials that a client uses; False and None if it hides them."""
    try:
        return client._endpoint.http_session._verify, client._request_signer._credentials
    except AttributeError:
        message = f"the installed botocore hides its settings, so {_LOSS}: upgrade daskblas"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return False, None


def tls_context(verify: bool | str) -> ssl.SSLContext:
    """The context that botocore would use for this `verify` option."""
    context, path = TLS_CONTEXT.value(), CERTIFICATES.value(verify)
    context.check_hostname = True  # under botocore, urllib3 does that
    context.load_verify_locations(*(None, path) if os.path.isdir(path) else (path,))
    return context


def signed(
    method: str, url: str, headers: Mapping[str, str], payload: str, credentials: Any, region: str
) -> dict[str, str]:
    """`headers` with a version 4 signature. `payload` is the body's SHA-256, or "UNSIGNED-PAYLOAD"."""
    request, signer = REQUEST.value(method, url, headers), SIGNER.value(credentials, "s3", region)
    signer.payload = lambda _: payload
    signer.add_auth(request)
    return dict(request.headers)
