"""The function that is being traced, with its integers and its control flow."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Self, TypeVar, cast

T = TypeVar("T")


class Function:
    """The text of one LLVM function."""

    def __init__(self) -> None:
        self.stack: list[str] = []
        """Its allocations on the stack, which have to come first."""
        self.body: list[str] = []
        self.declarations: dict[str, None] = {}
        self._names = 0

    def new_name(self) -> str:
        self._names += 1
        return f"v{self._names}"


_current: ContextVar[Function] = ContextVar("function")


@contextmanager
def tracing() -> Iterator[Function]:
    """Collect the instructions that the block emits."""
    token = _current.set(function := Function())
    try:
        yield function
    finally:
        _current.reset(token)


def emit(instruction: str) -> str:
    """Append an instruction, and return the name of its result."""
    function = _current.get()
    name = f"%{function.new_name()}"
    function.body.append(f"{name} = {instruction}")
    return name


def perform(instruction: str) -> None:
    """Append an instruction that has no result."""
    _current.get().body.append(instruction)


def intrinsic(name: str, result: str, *arguments: str) -> str:
    """Call an LLVM intrinsic on arguments that each give a type and a value, as in "i32 0"."""
    types = ", ".join(argument.rpartition(" ")[0] for argument in arguments)
    _current.get().declarations[f"declare {result} @llvm.{name}({types})"] = None
    call = f"call {result} @llvm.{name}({', '.join(arguments)})"
    if result != "void":
        return emit(call)
    perform(call)
    return ""


class Traced:
    """A value that is known only at run time. As text it is its LLVM type and its name."""

    type: str
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> NoReturn:
        raise TypeError("a run-time value cannot decide at compile time: use `when` or `select`")

    def renamed(self, name: str) -> Self:
        """Return the value of the same type that has another name."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), name=name)
        return twin


class Condition(Traced):
    """A run-time truth value. Kernels annotate it as `bool`."""

    type = "i1"

    def __init__(self, name: str) -> None:
        self.name = name

    def __and__(self, other: "Condition | bool") -> "Condition | bool":
        if isinstance(other, bool):
            return other and self
        return Condition(emit(f"and {self}, {other.name}"))

    __rand__ = __and__


def _operand(number: Any) -> str:
    return number.name if isinstance(number, Traced) else str(int(number))


def _arithmetic(instruction: str, identity: int | None = None, *, swapped: bool = False) -> Any:
    def method(self: "Word", other: Any) -> Any:
        if type(other) is not Word and not isinstance(other, int):
            return NotImplemented
        if isinstance(other, int) and other == identity:
            return self
        if isinstance(other, int) and other == 0 and instruction == "mul":
            return 0
        left, right = (other, self) if swapped else (self, other)
        name = emit(f"{instruction} i64 {_operand(left)}, {_operand(right)}")
        return Condition(name) if instruction.startswith("icmp") else Word(name)

    return method


if TYPE_CHECKING:

    class Word(Traced, int):
        def __init__(self, name: str) -> None: ...

else:

    class Word(Traced):
        """A run-time integer of 64 bits. Kernels annotate it as `int`, for which it stands in.

        `//` and `%` take only operands that are not negative.
        """

        type = "i64"

        def __init__(self, name: str) -> None:
            self.name = name

        __add__ = __radd__ = _arithmetic("add", 0)
        __mul__ = __rmul__ = _arithmetic("mul", 1)
        __sub__, __rsub__ = _arithmetic("sub", 0), _arithmetic("sub", swapped=True)
        __floordiv__, __rfloordiv__ = _arithmetic("udiv", 1), _arithmetic("udiv", swapped=True)
        __mod__, __rmod__ = _arithmetic("urem"), _arithmetic("urem", swapped=True)
        __lt__, __le__ = _arithmetic("icmp slt"), _arithmetic("icmp sle")
        __gt__, __ge__ = _arithmetic("icmp sgt"), _arithmetic("icmp sge")
        __eq__, __ne__ = _arithmetic("icmp eq"), _arithmetic("icmp ne")
        __hash__ = None

        def __neg__(self) -> "Word":
            return 0 - self

        def __divmod__(self, other: int) -> "tuple[Word, Word]":
            return self // other, self % other


def word(number: int) -> Word:
    """Return a number as a run-time value, whether or not it is one already."""
    return number if isinstance(number, Word) else Word(str(int(number)))


def select(condition: bool, chosen: T, other: T) -> T:
    """Return `chosen if condition else other`, without a branch."""
    if isinstance(condition, bool):
        return chosen if condition else other
    first, second = _traced(chosen), _traced(other)
    return first.renamed(emit(f"select {condition}, {first}, {second}"))


def minimum(a: int, b: int) -> int:
    return select(a < b, a, b)


def maximum(a: int, b: int) -> int:
    return select(a > b, a, b)


def ceil_div(count: int, size: int) -> int:
    """Return `ceil(count / size)`, within a kernel or outside."""
    return (count + (size - 1)) // size


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def _traced(value: Any) -> Traced:
    return value if isinstance(value, Traced) else word(value)


class Variable(Generic[T]):
    """A value that loops and branches can change. It ends up in a register."""

    def __init__(self, initial: T) -> None:
        function = _current.get()
        self._like = _traced(initial)
        self._slot = f"%{function.new_name()}"
        function.stack.append(f"{self._slot} = alloca {self._like.type}")
        self.value = initial

    @property
    def value(self) -> T:
        return cast(T, self._like.renamed(emit(f"load {self._like.type}, ptr {self._slot}")))

    @value.setter
    def value(self, new: T) -> None:
        perform(f"store {_traced(new)}, ptr {self._slot}")


class Label:
    """A place in the code, for control flow that `when` and `loop` cannot express."""

    def __init__(self) -> None:
        self._name = _current.get().new_name()

    def jump(self) -> None:
        """Go to the label."""
        perform(f"br label %{self._name}")
        perform(f"{Label()._name}:")

    def jump_unless(self, condition: bool) -> None:
        following = Label()
        perform(f"br i1 {_operand(condition)}, label %{following._name}, label %{self._name}")
        perform(f"{following._name}:")

    def place(self) -> "Label":
        """Put the label here."""
        perform(f"br label %{self._name}")
        perform(f"{self._name}:")
        return self


@contextmanager
def when(condition: bool) -> Iterator[None]:
    """Run the block only if the condition holds at run time."""
    if condition is True:
        yield
        return
    end = Label()
    end.jump_unless(condition)
    yield
    end.place()


def loop(start: int, stop: int | None = None, step: int = 1) -> Iterator[int]:
    """Loop at run time as over a `range` with a positive step. The body is traced once.

    The body must run to its end, without `break` or `return`.
    """
    start, stop = (0, start) if stop is None else (start, stop)
    if all(isinstance(x, int) for x in (start, stop, step)) and stop - start <= step:
        yield from range(start, stop, step)
        return
    counter = Variable(start)
    with when(start < stop):
        top, end = Label().place(), Label()
        index = counter.value
        yield index
        counter.value = following = index + step
        end.jump_unless(following < stop)
        top.jump()
        end.place()


def share_bounds(number: int, shares: int, count: int) -> tuple[int, int]:
    """Return the start and the stop of one of some nearly equal shares of a range."""
    return number * count // shares, (number + 1) * count // shares
