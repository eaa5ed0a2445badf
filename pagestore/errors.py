"""Every error that pagestore raises, under one root."""


class PagestoreError(Exception):
    """The root of all pagestore errors."""


class DamageError(PagestoreError):
    """A page cannot be read. Never a `LookupError`, or `mapping.get` would take damage for absence."""

    def __init__(self, page_id: bytes | str, cause: str = "") -> None:
        super().__init__(page_id, cause)
        self.page_id = page_id if isinstance(page_id, str) else page_id.hex()
        self.cause = cause


class MissingPageError(DamageError):
    """A page that is needed is not in the store."""

    def __str__(self) -> str:
        detail = f" ({self.cause})" if self.cause else ""
        return f"page {self.page_id} is missing{detail}; run `pagestore verify` to see what it affects"


class CorruptPageError(DamageError):
    """A page's stored bytes are not the ones that its id names."""

    def __str__(self) -> str:
        return f"page {self.page_id} is corrupt ({self.cause}); run `pagestore verify` to see what it affects"


class ConflictError(PagestoreError):
    """Someone else changed the run first. The change was certainly not applied."""


class CommitUnknownError(PagestoreError):
    """It cannot be established whether a commit was applied."""


class NotFoundError(PagestoreError):
    """There is no such store, run, tag, step or path."""


class UnsupportedValueError(PagestoreError):
    """A value cannot be saved, or rebuilt, exactly."""


class FormatError(PagestoreError):
    """Stored data or a file is not in a format that this release reads."""


class LimitError(PagestoreError):
    """Input is past a documented limit."""


class EnvironmentMismatchError(PagestoreError):
    """A run was written under another environment or with other parameters."""


class ReplayError(PagestoreError):
    """The journal cannot, or did not, reproduce the recorded state."""


class BackendError(PagestoreError):
    """The disk or the service failed or refused."""


class UsageError(PagestoreError, ValueError):
    """A call's arguments make no sense, such as a step that goes backwards."""
