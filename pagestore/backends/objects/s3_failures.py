"""What an S3 request can fail with: whether that may pass, and an error that names the cause and the cure."""

from botocore import exceptions

from pagestore.errors import BackendError, NotFoundError, PagestoreError
from pagestore.support.backoff import Backoff

_THROTTLED = {"SlowDown", "Throttling", "ThrottlingException", "RequestLimitExceeded", "TooManyRequestsException"}
_THROTTLED |= {"KMS.ThrottlingException", "RequestThrottled", "TooManyRequests"}
TRY_AGAIN = _THROTTLED | {"RequestTimeout", "InternalError", "ServiceUnavailable", "OperationAborted", "BadDigest"}
NEVER_SENT = (exceptions.EndpointConnectionError, exceptions.ConnectTimeoutError)
CUT = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.FlexibleChecksumError,
)

_BAD_CREDENTIALS = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken"}
_BAD_CREDENTIALS |= {"TokenRefreshRequired"}
_LOST_CREDENTIALS = (
    exceptions.NoCredentialsError,
    exceptions.PartialCredentialsError,
    exceptions.CredentialRetrievalError,
    exceptions.TokenRetrievalError,
)
_NO_CREDENTIALS = "no AWS credentials were found; set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
_PLAIN_UPLOADS = "it may not take uploads with a checksum; set AWS_REQUEST_CHECKSUM_CALCULATION=when_required"
_PERMISSIONS = (
    "access is denied; reading a store takes s3:GetObject and s3:ListBucket, "
    "writing also s3:PutObject, and gc also s3:DeleteObject"
)
# The first entry with a word that is in the server's code or message, in lower case, gives the cure.
_CURES = (
    (("invalidobjectstate",), "the object is archived; restore it, and keep archiving lifecycle rules off the store"),
    (("requesttimetooskewed",), "this machine's clock is too far from the server's; set it right"),
    (("kms.", "kms:", "kms "), "the bucket's KMS key must be enabled, and allow kms:Decrypt and kms:GenerateDataKey"),
    (("quota", "storagefull", "cap exceeded"), "it has no room; raise the quota, or free space with prune and gc"),
    (("missingcontentlength", "xamzcontentsha256mismatch", "aws-chunked", "x-amz-checksum"), _PLAIN_UPLOADS),
)


def is_failure(error: Exception) -> bool:
    """Whether the error is the server's, the network's or the credentials', and not a fault of the program."""
    return isinstance(error, (exceptions.ClientError, exceptions.BotoCoreError, *CUT)) or is_about_credentials(error)


def is_about_credentials(error: Exception) -> bool:
    # botocore raises a bare RuntimeError if it renews them, and they are still expired.
    is_expired = type(error) is RuntimeError and "credentials" in str(error).lower()
    return is_expired or isinstance(error, _LOST_CREDENTIALS) or code(error) in _BAD_CREDENTIALS


def is_about_connecting(error: Exception) -> bool:
    return isinstance(error, (*NEVER_SENT, exceptions.SSLError))


def is_unsupported(error: Exception) -> bool:
    return status(error) in (400, 501) and not may_pass(error) and not is_about_credentials(error)


def may_pass(error: Exception) -> bool:
    if code(error) == "404":  # The body was cut, and only it tells a missing key from a missing bucket.
        return True
    return isinstance(error, CUT) or code(error) in TRY_AGAIN or status(error) in (408, 409, 429, 500, 502, 503, 504)


def may_have_been_applied(error: exceptions.ClientError) -> bool:
    return status(error) >= 500 and status(error) not in (501, 507) and code(error) not in _THROTTLED


def code(error: Exception) -> str:
    return error.response.get("Error", {}).get("Code", "") if isinstance(error, exceptions.ClientError) else ""


def status(error: Exception) -> int:
    if isinstance(error, exceptions.ClientError):
        return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    return 0


def explain(error: Exception, failure: str, bucket: str, backoff: Backoff, *, anonymous: bool) -> PagestoreError:
    if code(error) == "NoSuchBucket":
        return NotFoundError(f"there is no bucket {bucket!r}; create it, or check the name and the endpoint")
    if isinstance(error, exceptions.NoCredentialsError) or (anonymous and status(error) in (400, 401, 403)):
        return BackendError(f"{failure}: {_NO_CREDENTIALS}")
    said = str(error)
    if isinstance(error, exceptions.ClientError):
        message = error.response.get("Error", {}).get("Message") or ""
        said = f"the server says {status(error)} {code(error)!r}, {message[:500]!r}"
    return BackendError(f"{failure} ({said}): {_cure(error, said.lower(), backoff)}")


def _cure(error: Exception, said: str, backoff: Backoff) -> str:
    if code(error) in _BAD_CREDENTIALS:
        return "the server rejects the credentials; renew or correct them"
    if is_about_credentials(error):
        return "the credentials are expired or incomplete; renew or correct them"
    if may_pass(error):
        return (
            f"{backoff.pauses + 1} attempts failed in {backoff.seconds:.0f} seconds; check the endpoint and the "
            "network. PAGESTORE_S3_WAIT_SECONDS sets how long a store that has worked waits for its server"
        )
    for words, cure in _CURES if status(error) else ():
        if any(word in said for word in words):
            return cure
    if status(error) == 403:
        return _PERMISSIONS if code(error) in ("AccessDenied", "403", "") else "ask those who run the server"
    if status(error) == 501:
        return "the server lacks a feature; use one that has conditional writes, such as MinIO"
    return "check the AWS settings"
