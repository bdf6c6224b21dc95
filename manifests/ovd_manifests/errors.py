"""The one exception that reaches users as a message instead of a traceback."""

from ovd_manifests.privacy import without_secrets


class UserError(Exception):
    """Something the user can put right. The message names the file, record or setting."""

    def __init__(self, message: str) -> None:
        super().__init__(without_secrets(message))


class GpuError(UserError):
    """One GPU cannot do its work. A run that has others goes on with those."""
