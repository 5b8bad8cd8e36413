"""How an option is declared: as a field of a dataclass, with its type, default and help."""

from collections.abc import Callable
from dataclasses import MISSING, dataclass, field, fields
from inspect import Signature, signature
from typing import TYPE_CHECKING, Any, Generic, TypeVar, dataclass_transform, get_args

from fewlabel.errors import InputError

Given = TypeVar("Given")
Value = TypeVar("Value")


class Converted(Generic[Given, Value]):
    """In `Annotated[Converted[Given, Value], convert]`, callers give one type and we read another.

    `convert` may refuse a value, and must accept its own result.
    """

    if TYPE_CHECKING:

        def __get__(self, options: object, kind: type) -> Value: ...
        def __set__(self, options: object, given: Given) -> None: ...


@dataclass(frozen=True)
class Declaration:
    metavar: str  # stands for the value in the help; empty for a switch
    help: str
    count: bool = False  # whether it must be 1 or more
    recorded: bool = False  # whether run.json keeps it, so that a resume must repeat it
    # The rest concerns only the command line.
    argument: bool = False  # given by position, with no flag
    required: bool = False  # even though Python has a default
    several: str = ""  # for a list, the pattern of its further values, as in --shots 1 2 5
    parse: Callable[[Any], Any] | None = None  # from the words to what Python would be given


def option(metavar: str, help: str, *, default: Any = MISSING, **details: Any) -> Any:
    """A field of `Options`. `details` are those of `Declaration`."""
    return field(default=default, metadata={"declaration": Declaration(metavar, help, **details)})


def flag(name: str) -> str:
    return f"-{name}" if len(name) == 1 else f"--{name.replace('_', '-')}"


def public_signature(options: Callable[..., Any]) -> Signature:
    """The parameters of a subclass of `Options`, with the types that callers give."""
    parameters = signature(options).parameters.values()
    return Signature([p.replace(annotation=given_and_read(p.annotation)[0]) for p in parameters])


def given_and_read(annotation: Any) -> tuple[Any, ...]:
    is_converted = hasattr(annotation, "__metadata__")
    return get_args(get_args(annotation)[0]) if is_converted else (annotation, annotation)


# Not declared frozen to type checkers, since mypy would then forget `Converted` in subclasses.
@dataclass_transform(field_specifiers=(option,))
class Options:
    """Each subclass is a frozen dataclass, whose constructor is a command's signature."""

    def __init_subclass__(cls, *, kw_only: bool = False) -> None:
        dataclass(frozen=True, kw_only=kw_only)(cls)

    def __post_init__(self) -> None:
        """Convert and check each value. A subclass adds the checks that concern several."""
        for each in fields(self):  # type: ignore[arg-type]
            value = getattr(self, each.name)
            for convert in getattr(each.type, "__metadata__", ()):
                object.__setattr__(self, each.name, value := convert(value))
            numbers = value if isinstance(value, list) else [value]
            if each.metadata["declaration"].count and any(n is not None and n < 1 for n in numbers):
                raise InputError(f"{flag(each.name)} is a count. Give 1 or more.")

    @classmethod
    def declarations(cls) -> dict[str, Declaration]:
        return {each.name: each.metadata["declaration"] for each in fields(cls)}  # type: ignore[arg-type]

    def values_of(self, group: type["Options"]) -> dict[str, Any]:
        """The values of one group of options, to pass on to another command."""
        return {name: getattr(self, name) for name in group.declarations()}

    def recorded(self) -> dict[str, Any]:
        """The values for run.json, by their flags.

        An option that is off or empty is stored as null, as it is in runs from before it existed.
        """
        names = (name for name, declaration in self.declarations().items() if declaration.recorded)
        values = {flag(name): getattr(self, name) for name in names}
        return {
            name: None if value is False or value == [] else value for name, value in values.items()
        }
