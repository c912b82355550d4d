"""A GET that bypasses botocore's pipeline: the only use of s3fs and aiobotocore internals.

botocore spends most of a GET's CPU time on resolving the bucket's URL and region and on parsing
headers. So only a bucket's first GET goes through it, and later ones reuse that URL and region.
`jobs/benchmarks/s3_get.py` measures the gain.
"""

import re
from typing import Any
from urllib.parse import quote

from aiohttp import ClientResponse
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import ReadOnlyCredentials
from s3fs import S3FileSystem

from edgeboxes.fs.http import read_error_response


class DirectGetter:
    """Sends GETs with `file_system`'s connection pool, signed with `keys` unless they are None."""

    def __init__(self, file_system: S3FileSystem, keys: ReadOnlyCredentials | None) -> None:
        self._file_system, self._keys = file_system, keys
        # By bucket: the URL that precedes a key, and the signer.
        self.routes: dict[str, tuple[str, S3SigV4Auth | None]] = {}
        file_system.s3.meta.events.register("after-call.s3.GetObject", _keep_raw_response)

    async def send_get(self, bucket: str, key: str, headers: dict[str, str]) -> ClientResponse:
        """Start a GET, and leave the body to the caller."""
        if bucket not in self.routes:
            return await self._send_through_botocore(bucket, key, headers)
        base_url, signer = self.routes[bucket]
        if self._file_system.req_kw:
            headers = headers | {"x-amz-request-payer": "requester"}
        request = AWSRequest("GET", base_url + quote(key, safe="/~"), headers, stream_output=True)
        if signer:
            signer.add_auth(request)
        # The client's own HTTP session has its proxies, certificates and timeouts.
        session = self._file_system.s3._endpoint.http_session
        response = (await session.send(request.prepare())).raw
        if response.status >= 300:
            raise await read_error_response(response, "GetObject")
        return response

    async def _send_through_botocore(
        self, bucket: str, key: str, headers: dict[str, str]
    ) -> ClientResponse:
        file_system = self._file_system
        parameters = {"Bucket": bucket, "Key": key, **headers, **file_system.req_kw}
        response = (await file_system._call_s3("get_object", **parameters))["RawResponse"]
        request, path = response.request_info, quote(key, safe="/~")
        region = re.search(r"/([^/]*)/s3/aws4_request", request.headers.get("Authorization", ""))
        # Directory buckets sign differently and SSE-C adds headers, so both stay with botocore.
        is_plain = "SSECustomerKey" not in file_system.s3_additional_kwargs
        if is_plain and (region or not self._keys) and str(request.url).endswith("/" + path):
            signer = S3SigV4Auth(self._keys, "s3", region[1]) if region else None
            self.routes[bucket] = str(request.url).removesuffix(path), signer
        return response


def _keep_raw_response(http_response: Any, parsed: dict[str, Any], **_: Any) -> None:
    parsed["RawResponse"] = http_response.raw
