"""Writes a kernel over channels-last maps as LLVM text, from Python that reads like its loops.

A map is a matrix with a row for each pixel, and a vector holds neighbouring channels of one row.
Nothing here depends on a size, so one kernel serves all maps of the same types.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from struct import pack, unpack
from typing import Literal, NamedTuple, TypeAlias

Element: TypeAlias = Literal["i16", "float", "double"]
"""`i16` is the storage of bfloat16."""
Real: TypeAlias = Literal["float", "double"]

HEADER = ("rows", "channels", "parts")
"""The arguments that every kernel starts with. The rows are shared out in `parts` parts."""
_SUFFIXES = {"i16": "i16", "float": "f32", "double": "f64"}
_SHARED_SLOTS, _OWN_SLOTS = 6, 2


class Lanes(NamedTuple):
    """The channels of one vector. `mask` is set where they would run past the last."""

    first: str
    mask: str | None


@dataclass(frozen=True)
class Vector:
    builder: Builder
    real: Real
    name: str

    def __str__(self) -> str:
        return f"{self.builder.vector(self.real)} {self.name}"

    def _with(self, operation: str, other: Vector | float) -> Vector:
        other = other if isinstance(other, Vector) else self.builder.constant(other, self.real)
        assert other.real == self.real
        return Vector(
            self.builder, self.real, self.builder.value(f"{operation} {self}, {other.name}")
        )

    def __add__(self, other: Vector | float) -> Vector:
        return self._with("fadd", other)

    def __sub__(self, other: Vector | float) -> Vector:
        return self._with("fsub", other)

    def __mul__(self, other: Vector | float) -> Vector:
        return self._with("fmul", other)

    def __truediv__(self, other: Vector | float) -> Vector:
        return self._with("fdiv", other)

    def _intrinsic(self, name: str, *others: Vector) -> Vector:
        builder, operands = self.builder, (self, *others)
        kind = builder.vector(self.real)
        call = builder.intrinsic(kind, name, self.real, "", ", ".join([kind] * len(operands)))
        return Vector(builder, self.real, builder.value(f"{call}({', '.join(map(str, operands))})"))

    def times_plus(self, factor: Vector, term: Vector) -> Vector:
        return self._intrinsic("fmuladd", factor, term)

    def sqrt(self) -> Vector:
        return self._intrinsic("sqrt")

    def unless(self, test: Vector, order: Literal["le", "ge"], bound: float, to: float) -> Vector:
        """`to` where `test` is at or past the bound, and this vector elsewhere and at a NaN."""
        builder = self.builder
        past = test._with(f"fcmp o{order}", bound).name
        chosen = f"select {builder.vector('i1')} {past}, {builder.constant(to, self.real)}, {self}"
        return Vector(builder, self.real, builder.value(chosen))

    def to(self, real: Real) -> Vector:
        if real == self.real:
            return self
        cast = f"{'fpext' if real == 'double' else 'fptrunc'} {self} to {self.builder.vector(real)}"
        return Vector(self.builder, real, self.builder.value(cast))


@dataclass(frozen=True)
class Array:
    """Memory with a value for each channel or, for a map, a row of them for each pixel."""

    builder: Builder
    element: Element
    base: str
    pitch: str = "0"
    ahead: str | None = None
    """For a row, how far on the memory lies that will be wanted soon."""

    @property
    def real(self) -> Real:
        """The type in which its values are worked on."""
        return "double" if self.element == "double" else "float"

    def _moved(self, offset: str) -> Array:
        base = self.builder.value(f"getelementptr {self.element}, ptr {self.base}, i64 {offset}")
        return Array(self.builder, self.element, base)

    def row(self, index: str, starts_at: str = "0") -> Array:
        """One pixel's channels, the first of which counts as channel `starts_at`."""
        builder = self.builder
        row = self._moved(builder.whole("sub", builder.whole("mul", index, self.pitch), starts_at))
        return replace(row, ahead=builder.whole("mul", "%ahead", self.pitch))

    def _address(self, lanes: Lanes) -> str:
        here = self._moved(lanes.first)
        if self.ahead:  # The processor's own prefetcher does not follow so many rows at once.
            later = here._moved(self.ahead).base
            self.builder.line(f"call void @llvm.prefetch.p0(ptr {later}, i32 0, i32 3, i32 1)")
        return here.base

    def __getitem__(self, lanes: Lanes) -> Vector:
        builder, kind = self.builder, self.builder.vector(self.element)
        address = self._address(lanes)
        if lanes.mask is None:
            loaded = builder.value(f"load {kind}, ptr {address}, align 2")
        else:
            mask = builder.vector("i1")
            types = f"ptr, i32, {mask}, {kind}"
            call = builder.intrinsic(kind, "masked.load", self.element, ".p0", types)
            rest = f"i32 2, {mask} {lanes.mask}, {kind} zeroinitializer"
            loaded = builder.value(f"{call}(ptr {address}, {rest})")
        return self._widened(loaded)

    def __setitem__(self, lanes: Lanes, vector: Vector) -> None:
        builder, kind = self.builder, self.builder.vector(self.element)
        address, stored = self._address(lanes), self._narrowed(vector)
        if lanes.mask is None:
            builder.line(f"store {kind} {stored}, ptr {address}, align 2")
        else:
            mask = builder.vector("i1")
            types = f"{kind}, ptr, i32, {mask}"
            call = builder.intrinsic("void", "masked.store", self.element, ".p0", types)
            builder.line(f"{call}({kind} {stored}, ptr {address}, i32 2, {mask} {lanes.mask})")

    def rounded(self, vector: Vector) -> Vector:
        """The vector as it would be read back from here."""
        return self._widened(self._narrowed(vector))

    def _widened(self, stored: str) -> Vector:
        builder = self.builder
        if self.element == "i16":
            words = builder.vector("i32")
            bits = builder.value(f"zext {builder.vector('i16')} {stored} to {words}")
            bits = builder.value(f"shl {words} {bits}, splat (i32 16)")
            stored = builder.value(f"bitcast {words} {bits} to {builder.vector('float')}")
        return Vector(builder, self.real, stored)

    def _narrowed(self, vector: Vector) -> str:
        builder, vector = self.builder, vector.to(self.real)
        if self.element != "i16":
            return vector.name
        # To the nearest, and to the even one of two. A NaN would round to something else.
        words = builder.vector("i32")
        bits = builder.value(f"bitcast {vector} to {words}")
        odd = builder.value(f"lshr {words} {bits}, splat (i32 16)")
        odd = builder.value(f"and {words} {odd}, splat (i32 1)")
        bits = builder.value(f"add {words} {bits}, {odd}")
        bits = builder.value(f"add {words} {bits}, splat (i32 32767)")
        bits = builder.value(f"lshr {words} {bits}, splat (i32 16)")
        is_nan = f"{builder.vector('i1')} {builder.value(f'fcmp uno {vector}, {vector.name}')}"
        bits = builder.value(f"select {is_nan}, {words} splat (i32 32704), {words} {bits}")
        return builder.value(f"trunc {words} {bits} to {builder.vector('i16')}")


class Sum:
    """A running sum in a register."""

    def __init__(self, builder: Builder, real: Real) -> None:
        self._builder, self._real = builder, real
        self._place = builder.stack(builder.vector(real))
        self._set(builder.constant(0, real))

    def _set(self, vector: Vector) -> None:
        self._builder.line(f"store {vector}, ptr {self._place}")

    @property
    def total(self) -> Vector:
        loaded = f"load {self._builder.vector(self._real)}, ptr {self._place}"
        return Vector(self._builder, self._real, self._builder.value(loaded))

    def add(self, term: Vector, factor: Vector | None = None) -> None:
        self._set(self.total + term if factor is None else term.times_plus(factor, self.total))


class Builder:
    """Statements go to the serial function `@run`, or inside `parallel` to a function of their own.

    An argument has the same name in each function. `kinds` are the arguments' LLVM types.
    """

    def __init__(self, lanes: int, kinds: list[str]) -> None:
        self._lanes, self._kinds = lanes, kinds
        self._numbers = count()
        self._declared: dict[str, None] = {}
        self._functions: list[str] = []
        self._head: list[str] = []
        self._body: list[str] = []

    def vector(self, element: str) -> str:
        return f"<{self._lanes} x {element}>"

    def line(self, text: str) -> None:
        self._body.append(text)

    def value(self, expression: str) -> str:
        name = f"%v{next(self._numbers)}"
        self.line(f"{name} = {expression}")
        return name

    def stack(self, kind: str) -> str:
        name = f"%v{next(self._numbers)}"
        self._head.append(f"{name} = alloca {kind}")
        return name

    def intrinsic(self, result: str, name: str, element: Element, ending: str, types: str) -> str:
        function = f"{result} @llvm.{name}.v{self._lanes}{_SUFFIXES[element]}{ending}"
        self._declared[f"declare {function}({types})"] = None
        return f"call {function}"

    def whole(self, operation: str, a: str, b: str | int) -> str:
        """Arithmetic on indices: `add`, `sub`, `mul`, `sdiv`, `smin` or `smax`."""
        if operation in ("smin", "smax"):
            return self.value(f"call i64 @llvm.{operation}.i64(i64 {a}, i64 {b})")
        return self.value(f"{operation} i64 {a}, {b}")

    def _splat(self, element: str, scalar: str) -> str:
        kind = self.vector(element)
        first = self.value(f"insertelement {kind} poison, {element} {scalar}, i32 0")
        order = f"{self.vector('i32')} zeroinitializer"
        return self.value(f"shufflevector {kind} {first}, {kind} poison, {order}")

    def constant(self, number: float, real: Real) -> Vector:
        (bits,) = unpack("Q", pack("d", number))
        return Vector(self, real, f"splat ({real} 0x{bits:016X})")

    def broadcast(self, argument: str) -> Vector:
        """A float argument in every lane."""
        return Vector(self, "double", self._splat("double", argument))

    def row_count(self) -> Vector:
        return self.broadcast(self.value("sitofp i64 %rows to double"))

    def _slot(self, index: str, real: Real) -> Array:
        offset = self.whole("mul", index, "%slot")
        return Array(self, real, self.value(f"getelementptr double, ptr %scratch, i64 {offset}"))

    def shared(self, index: int, real: Real) -> Array:
        """Scratch memory with a value for each channel."""
        assert index < _SHARED_SLOTS
        return self._slot(str(index), real)

    def partial(self, part: str, index: int) -> Array:
        """Scratch memory for the sums of one part of the rows. It starts at zero."""
        assert index < _OWN_SLOTS
        first = self.whole("mul", part, _OWN_SLOTS)
        return self._slot(self.whole("add", first, _SHARED_SLOTS + index), "double")

    @contextmanager
    def loop(self, start: str, stop: str, step: str | int = 1) -> Iterator[str]:
        label, place = f"loop{next(self._numbers)}", self.stack("i64")
        self._body += [f"store i64 {start}, ptr {place}", f"br label %{label}", f"{label}:"]
        index = self.value(f"load i64, ptr {place}")
        more = self.value(f"icmp slt i64 {index}, {stop}")
        self._body += [f"br i1 {more}, label %{label}.body, label %{label}.end", f"{label}.body:"]
        yield index
        self.line(f"store i64 {self.whole('add', index, step)}, ptr {place}")
        self._body += [f"br label %{label}", f"{label}.end:"]

    def channels(self, start: str = "0", stop: str = "%channels") -> Iterator[Lanes]:
        """The body of a `for` over this is written twice: for whole vectors, and for the rest."""
        left = self.whole("srem", self.whole("sub", stop, start), self._lanes)
        last = self.whole("sub", stop, left)
        with self.loop(start, last, self._lanes) as first:
            yield Lanes(first, None)
        with self.loop(last, stop, self._lanes) as first:
            places = ", ".join(f"i32 {lane}" for lane in range(self._lanes))
            bound = self._splat("i32", self.value(f"trunc i64 {left} to i32"))
            yield Lanes(first, self.value(f"icmp slt {self.vector('i32')} <{places}>, {bound}"))

    @contextmanager
    def parallel(self) -> Iterator[tuple[str, str, str]]:
        """Shares the rows out to the threads. Gives a part, and the bounds of some of its rows."""
        name, outer = f"@phase{next(self._numbers)}", (self._head, self._body)
        self._head, self._body = [], []
        first, stop = (
            self.whole("sdiv", self.whole("mul", part, "%rows"), "%parts")
            for part in ("%part", self.whole("add", "%part", 1))
        )
        # Enough rows to be worth loading a vector's constants, but few streams through memory.
        height = self.whole("smax", self.whole("sdiv", "1024", "%channels"), 4)
        height = self.whole("smin", height, 32)
        far = self.whole("sdiv", "2048", "%channels")
        self.line(f"%ahead = call i64 @llvm.smax.i64(i64 {far}, i64 4)")
        with self.loop(first, stop, height) as top:
            yield "%part", top, self.whole("smin", self.whole("add", top, height), stop)
        self._functions += [
            f"define internal void {name}(ptr %arguments, ptr %scratch, i64 %part) #1 {{",
            *self._opening(),
            *self._body,
            "ret void }",
            _TEAM.format(name=name),
        ]
        self._head, self._body = outer
        self.line(f"call void {name}.start(ptr %arguments, ptr %scratch, i64 %parts)")

    def _opening(self) -> list[str]:
        lines = [*self._head]
        names = [*HEADER, *[f"a{place}" for place in range(len(self._kinds))]]
        for place, (name, kind) in enumerate(
            zip(names, ["i64"] * len(HEADER) + self._kinds, strict=True)
        ):
            lines.append(f"%{name}.at = getelementptr i64, ptr %arguments, i64 {place}")
            lines.append(f"%{name} = load {kind}, ptr %{name}.at, align 1")
        # A cache line of padding keeps the threads' sums apart.
        return [*lines, "%slot = add i64 %channels, 16"]

    def text(self) -> str:
        return "\n".join(
            [
                *self._declared,
                *self._functions,
                "define i32 @run(ptr %arguments) #0 {",
                *self._opening(),
                _ALLOCATE,
                *self._body,
                "call void @free(ptr %scratch)",
                "ret i32 0 }",
                _DECLARATIONS,
            ]
        )


_ALLOCATE = f"""%own = mul i64 %parts, {_OWN_SLOTS}
%slots = add i64 %own, {_SHARED_SLOTS}
%doubles = mul i64 %slots, %slot
%scratch = call ptr @calloc(i64 %doubles, i64 8)
%failed = icmp eq ptr %scratch, null
br i1 %failed, label %fail, label %go
fail: ret i32 1
go:"""

# The team may be smaller than was asked for, so a thread takes every so many parts.
_TEAM = """define internal void {name}.thread(ptr %job) #0 {{
entry:
  %fields = load {{ptr, ptr, i64}}, ptr %job
  %arguments = extractvalue {{ptr, ptr, i64}} %fields, 0
  %scratch = extractvalue {{ptr, ptr, i64}} %fields, 1
  %parts = extractvalue {{ptr, ptr, i64}} %fields, 2
  %me = call i32 @omp_get_thread_num()
  %team = call i32 @omp_get_num_threads()
  %first = zext i32 %me to i64
  %step = zext i32 %team to i64
  br label %next
next:
  %part = phi i64 [%first, %entry], [%later, %next]
  call void {name}(ptr %arguments, ptr %scratch, i64 %part)
  %later = add i64 %part, %step
  %more = icmp slt i64 %later, %parts
  br i1 %more, label %next, label %done
done:
  ret void
}}
define internal void {name}.start(ptr %arguments, ptr %scratch, i64 %parts) #0 {{
  %job = alloca {{ptr, ptr, i64}}
  %alone = icmp eq i64 %parts, 1
  br i1 %alone, label %here, label %spread
here:
  call void {name}(ptr %arguments, ptr %scratch, i64 0)
  ret void
spread:
  %one = insertvalue {{ptr, ptr, i64}} poison, ptr %arguments, 0
  %two = insertvalue {{ptr, ptr, i64}} %one, ptr %scratch, 1
  %fields = insertvalue {{ptr, ptr, i64}} %two, i64 %parts, 2
  store {{ptr, ptr, i64}} %fields, ptr %job
  %threads = trunc i64 %parts to i32
  call void @GOMP_parallel(ptr {name}.thread, ptr %job, i32 %threads, i32 0)
  ret void
}}"""

_DECLARATIONS = """declare ptr @calloc(i64, i64)
declare void @free(ptr)
declare void @llvm.prefetch.p0(ptr, i32, i32, i32)
declare i64 @llvm.smin.i64(i64, i64)
declare i64 @llvm.smax.i64(i64, i64)
declare i32 @omp_get_thread_num()
declare i32 @omp_get_num_threads()
declare void @GOMP_parallel(ptr, ptr, i32, i32)
attributes #0 = { nounwind "min-legal-vector-width"="512" }
attributes #1 = { nounwind noinline "min-legal-vector-width"="512" }"""
