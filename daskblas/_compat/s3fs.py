"""The private parts of s3fs."""

from daskblas._compat import Private

CALL_S3 = Private("s3fs:S3FileSystem._call_s3", "an upload that the server stops taking does not time out")
"""The coroutine behind `call_s3`. Unlike that, it can be cancelled."""
