"""An error response, in OpenAI's format or Anthropic's."""

from typing import Any

from pydantic import ValidationError

_MAX_VALIDATION_MESSAGE_LENGTH = 400  # pydantic quotes an unknown union tag in full.
_MAX_KEY_LENGTH = 80
_UNION_BRANCH_LABELS = ("str", "constrained-str")
_ANTHROPIC_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param
        self.code = code

    @property
    def body(self) -> dict[str, Any]:
        error_type = "server_error" if self.status >= 500 else "invalid_request_error"
        fields = {"message": self.message, "type": error_type}
        return {"error": fields | {"param": self.param, "code": self.code}}

    @property
    def anthropic_body(self) -> dict[str, Any]:
        error_type = _ANTHROPIC_ERROR_TYPES.get(self.status, "invalid_request_error")
        # The format has no error codes, so clients detect an overflow by this prefix.
        prefix = "prompt is too long: " if self.code == "context_length_exceeded" else ""
        return {"type": "error", "error": {"type": error_type, "message": prefix + self.message}}

    @classmethod
    def from_exception(cls, error: "ApiError | ValidationError") -> "ApiError":
        if isinstance(error, ApiError):
            return error
        # Among a union's errors, the deepest belongs to the branch that the caller intended. Fields
        # after an unknown key are not read, so "missing" errors have the lowest priority.
        details = error.errors()
        deepest_error = max(
            details, key=lambda detail: (len(detail["loc"]), detail["type"] != "missing")
        )
        path = _get_field_path(deepest_error["loc"])
        # Each branch of a union may have an error at that path.
        messages = [detail["msg"] for detail in details if _get_field_path(detail["loc"]) == path]
        message = "; or ".join(dict.fromkeys(messages))[:_MAX_VALIDATION_MESSAGE_LENGTH]
        if deepest_error["type"] == "extra_forbidden":
            message = "this parameter isn't supported"
        location = ".".join(path) or "the body"
        return cls(400, f"{location}: {message}", path[0] if path else None)


def _get_field_path(location: tuple[int | str, ...]) -> list[str]:
    """A pydantic error's location, without the labels of union branches."""
    keys = (str(part)[:_MAX_KEY_LENGTH] for part in location)
    return [key for key in keys if "[" not in key and key not in _UNION_BRANCH_LABELS]
