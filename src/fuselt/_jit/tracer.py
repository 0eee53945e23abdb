"""Running a formula on symbols, to get it as CUDA statements."""

from typing import NoReturn, TypeAlias


class Symbol:
    """A CUDA expression of the type `Work`, or a condition. Each operator adds a statement."""

    def __init__(self, trace: "Trace", text: str) -> None:
        self.trace, self.text = trace, text

    def __neg__(self) -> "Symbol":
        return self.trace.apply("-{}", self)

    def __invert__(self) -> "Symbol":
        return self.trace.apply("!{}", self)

    def __add__(self, other: "_Term") -> "Symbol":
        return self.trace.apply("{} + {}", self, other)

    def __sub__(self, other: "_Term") -> "Symbol":
        return self.trace.apply("{} - {}", self, other)

    def __rsub__(self, other: "_Term") -> "Symbol":
        return self.trace.apply("{} - {}", other, self)

    def __mul__(self, other: "_Term") -> "Symbol":
        return self.trace.apply("{} * {}", self, other)

    def __lt__(self, other: "_Term") -> "Symbol":
        return self.trace.apply("{} < {}", self, other)

    def __le__(self, other: "_Term") -> "Symbol":
        return self.trace.apply("{} <= {}", self, other)

    def __gt__(self, other: "_Term") -> "Symbol":
        return self.trace.apply("{} > {}", self, other)

    def __bool__(self) -> NoReturn:
        raise TypeError("a formula cannot branch on a value; use `where`")

    __radd__ = __add__
    __rmul__ = __mul__


_Term: TypeAlias = Symbol | float


class Trace:
    """The formulas' `Math`, as calls into math.cuh. A repeated term is computed once."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}  # by expression

    def statements(self) -> list[str]:
        """Return the definitions of every symbol so far, in order."""
        return [f"const auto {name} = {text};" for text, name in self._names.items()]

    def apply(self, pattern: str, *terms: _Term) -> Symbol:
        """Return a symbol for `pattern`, filled with `terms`."""
        texts = (term.text if isinstance(term, Symbol) else f"Work({term!r})" for term in terms)
        return Symbol(self, self._names.setdefault(pattern.format(*texts), f"t{len(self._names)}"))

    def where(self, condition: _Term, yes: _Term, no: _Term) -> Symbol:
        return self.apply("{} ? {} : {}", condition, yes, no)

    def divide(self, top: _Term, bottom: _Term) -> Symbol:
        return self.apply("divide({}, {})", top, bottom)

    def exp(self, z: _Term) -> Symbol:
        return self.apply("exponential({})", z)

    def exp2(self, z: _Term) -> Symbol:
        return self.apply("power_of_two({})", z)

    def tanh(self, z: _Term) -> Symbol:
        return self.apply("tanh({})", z)

    def at_least(self, z: _Term, bound: float) -> Symbol:
        return self.apply("at_least({}, {})", z, bound)

    def capped_magnitude(self, z: _Term, cap: float) -> Symbol:
        return self.apply("fmin(fabs({}), {})", z, cap)

    def normal_tail(self, distance: _Term) -> Symbol:
        return self.apply("normal_tail({})", distance)

    def round_to_result(self, z: _Term) -> Symbol:
        return self.apply("convert<Work>(convert<Result>({}))", z)

    def add(self, left: _Term, right: _Term) -> Symbol:
        return self.apply("add({}, {})", left, right)

    def multiply_add(self, left: _Term, right: _Term, addend: _Term) -> Symbol:
        return self.apply("multiply_add({}, {}, {})", left, right, addend)
