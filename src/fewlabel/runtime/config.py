"""The base of all typed settings."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PositiveFloat, ValidationError

from fewlabel.errors import InputError, some_of


class Settings(BaseModel):
    """Frozen, and strict about keys, so that a misspelt option is never ignored."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


Kind = TypeVar("Kind", bound=Settings)


def validated(
    kind: type[Kind], values: Mapping[str, Any], *, subject: str, prefix: str = ""
) -> Kind:
    """Check what a user wrote. A refusal begins with `subject`, then the key under `prefix`."""
    try:
        return kind(**values)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(part for part in (prefix, *problem["loc"]) if part and isinstance(part, str))
        if problem["type"] == "extra_forbidden":
            known = some_of(kind.model_fields, limit=99)
            raise InputError(f"{subject} {key} is unknown. Use {known}.") from error
        raise InputError(
            f"{subject} {key} cannot be {problem['input']!r}. {problem['msg']}."
        ) from error


def _ascending(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("give the lower bound first")
    return bounds


Fraction = Annotated[float, Field(ge=0, le=1)]
_Share = Annotated[float, Field(gt=0, le=1)]
AreaRange = Annotated[tuple[_Share, _Share], AfterValidator(_ascending)]
PositiveRange = Annotated[tuple[PositiveFloat, PositiveFloat], AfterValidator(_ascending)]
