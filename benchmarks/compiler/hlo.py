"""Reading the text of a program that XLA has compiled for a GPU, as the launches that it makes."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

_INSTRUCTION = re.compile(r"\s+(ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$")
_ARRAY = re.compile(r"(pred|[a-z]+\d+\w*)\[([\d,]*)\]")
_VIEWS = {"bitcast", "get-tuple-element", "tuple", "parameter", "constant", "opt-barrier"}
_FREE = {*_VIEWS, "after-all", "add-dependency", "partition-id", "replica-id"}
_PARTIAL_READS = {"slice", "dynamic-slice", "gather"}
_COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")
_CUBES = {"syevd": 9, "getrf": 2 / 3, "potrf": 1 / 3}
"""The usual counts of operations in a factorisation, over its side cubed."""
_LEAST_TENSOR_WIDTH = 4  # cuDNN has no tensor-core kernel for narrower groups

Runs = Callable[[str], float | None]
"""A decision's place in the source -> how often a round runs what it guards, if that is known."""


class Array(NamedTuple):
    kind: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * (
            1 if self.kind == "pred" else int(re.findall(r"\d+", self.kind)[0]) // 8
        )


class Instruction(NamedTuple):
    opcode: str
    results: list[Array]
    operands: list["Instruction"]
    attributes: str

    def attribute(self, pattern: str) -> str:
        return found[1] if (found := re.search(pattern, self.attributes)) else ""

    @property
    def array(self) -> Array:
        return self.results[0]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.results)

    @property
    def place(self) -> str:
        return self.attribute(r'op_name="([^"]*)"')

    @property
    def target(self) -> str:
        return self.attribute(r'custom_call_target="([^"]*)"')


class Launch(NamedTuple):
    """One kernel, library call, exchange or wait, which a round repeats so many `times`.

    Attributes:
      flops: of its products and convolutions.
      unit: what they run on: `tf32` or `bf16` tensor cores, or plain `fp32` ones.
      place: JAX's path of scopes to it.
    """

    kind: str
    times: float
    place: str
    nbytes: float = 0
    flops: float = 0
    unit: str = "fp32"


class Program:
    """Each computation's instructions, in order. The last is its result."""

    def __init__(self, text: str) -> None:
        self._computations: dict[str, list[Instruction]] = defaultdict(list)
        named: dict[str, Instruction] = {}
        for line in text.splitlines():
            if header := re.match(r"(ENTRY )?%(\S+) \(", line):
                body = self._computations["ENTRY" if header[1] else header[2]]
            elif found := _INSTRUCTION.match(line):
                _, name, results, opcode, operands, attributes = found.groups("")
                arrays = [Array(kind, _numbers(shape)) for kind, shape in _ARRAY.findall(results)]
                read = [named[one] for one in re.findall(r"%([^\s,]+)", operands)]
                attributes += f" number={operands}" * (opcode == "parameter")
                named[name] = Instruction(opcode, arrays, read, attributes)
                body.append(named[name])

    def launches(self, runs: Runs = lambda place: None) -> list[Launch]:
        """Without `runs`, a branch is always taken, and a loop that data ends makes no trip."""
        return list(self._walk("ENTRY", 1, runs))

    def _walk(self, computation: str, times: float, runs: Runs) -> Iterator[Launch]:
        for step in self._computations[computation]:
            if step.opcode == "while":
                if known := step.attribute(r'known_trip_count":\{"n":"(\d+)"'):
                    trips = times * int(known)
                else:
                    trips = runs(step.place) or 0
                    yield Launch("wait", times + trips, step.place)
                    yield from self._walk(
                        step.attribute(r"condition=%([^\s,]+)"), times + trips, runs
                    )
                yield from self._walk(step.attribute(r"body=%([^\s,]+)"), trips, runs)
            elif step.opcode == "conditional":
                yield Launch("wait", times, step.place)
                yield from self._branch(step, times, runs)
            elif step.opcode in ("call", "async-start"):
                yield from self._walk(step.attribute(r"(?:to_apply|calls)=%([^\s,]+)"), times, runs)
            elif step.opcode.removesuffix("-start") in _COLLECTIVES:
                yield Launch("exchange", times, step.place, _exchanged(step))
            elif step.opcode not in _FREE and not step.opcode.endswith("-done"):
                yield from self._kernel(step, times)

    def _branch(self, step: Instruction, times: float, runs: Runs) -> list[Launch]:
        """The costliest. `runs` speaks of the innermost of several decisions."""
        names = re.findall(r"%([^\s,}]+)", step.attributes.partition(", metadata=")[0])
        branches = [list(self._walk(name, times, runs)) for name in names]
        chosen = max(range(len(names)), key=lambda n: sum(one.flops for one in branches[n]))
        taken = runs(step.place)
        if taken is None or any(one.kind == "wait" for one in branches[chosen]):
            return branches[chosen]
        return list(self._walk(names[chosen], taken, runs))

    def _kernel(self, step: Instruction, times: float) -> Iterator[Launch]:
        if step.opcode == "custom-call":
            nbytes = step.array.nbytes + sum(one.nbytes for one in step.operands)
            kind, flops, unit = _library_call(step)
            yield Launch(kind, times, step.place, nbytes, flops, unit)
            return
        body = self._computations[step.attribute(r"calls=%([^\s,]+)")] or [step]
        dots = [one for one in self._within(body) if one.opcode == "dot"]
        nbytes = _moved(body) if step.opcode == "fusion" else 2 * step.nbytes
        if not dots:
            yield Launch("kernel", times, step.place, nbytes)
            return
        summed = (_numbers(dot.attribute(r"lhs_contracting_dims=\{(.*?)\}")) for dot in dots)
        flops = sum(map(_product_flops, dots, summed))
        yield Launch(
            "Triton product", times, dots[0].place or step.place, nbytes, flops, _unit(dots[0])
        )

    def _within(self, body: list[Instruction]) -> Iterator[Instruction]:
        for step in body:
            yield step
            if step.opcode == "fusion" and len(body) > 1:
                yield from self._within(self._computations[step.attribute(r"calls=%([^\s,]+)")])


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


def _moved(fused: list[Instruction]) -> int:
    """A fusion's bytes. A slice reads only its part, and an update in place writes only its own."""

    def source(step: Instruction) -> Instruction:
        return source(step.operands[0]) if step.opcode == "bitcast" else step

    root, read = source(fused[-1]), defaultdict(int)
    results = [source(one) for one in root.operands] if root.opcode == "tuple" else [root]
    updates = {"dynamic-update-slice": 1, "scatter": -1}
    for step in fused:
        for index, operand in enumerate(map(source, step.operands)):
            is_kept = index == 0 and step.opcode in updates
            if operand.opcode == "parameter" and step.opcode != "bitcast" and not is_kept:
                part = step if index == 0 and step.opcode in _PARTIAL_READS else operand
                read[id(operand)] = min(operand.nbytes, read[id(operand)] + part.nbytes)
    written = (
        one.operands[updates[one.opcode]] if one.opcode in updates else one for one in results
    )
    return sum(read.values()) + sum(one.nbytes for one in written)


def _exchanged(step: Instruction) -> int:
    """About what one card receives."""
    operands = sum(one.nbytes for one in step.operands)
    if step.opcode.startswith("all-gather"):
        return step.nbytes - operands * (1 + step.opcode.endswith("-start"))
    return operands


def _product_flops(step: Instruction, summed: tuple[int, ...]) -> int:
    return 2 * step.array.size * math.prod(step.operands[0].array.shape[axis] for axis in summed)


def _unit(step: Instruction) -> str:
    if step.operands[0].array.kind == "bf16":
        return "bf16"
    is_exact = re.search(r'operand_precision(=\{highest|":\["HIGHEST)', step.attributes)
    return "fp32" if is_exact else "tf32"


def _library_call(step: Instruction) -> tuple[str, float, str]:
    library, _, name = step.target.lstrip("_").partition("$")
    if library == "cudnn":
        return _convolution(step, name)
    if library == "cublas" and name != "triangularSolve":
        config = json.loads(step.attribute(r"backend_config=(\{.*\})"))["gemm_backend_config"]
        summed = config["dot_dimension_numbers"]["lhs_contracting_dimensions"]
        return "cuBLAS product", _product_flops(step, tuple(map(int, summed))), _unit(step)
    if library == "cublas":
        return "cuBLAS solve", step.array.size * step.operands[0].array.shape[-1], "fp32"
    for name, factor in _CUBES.items():
        if name in library:
            return f"cuSOLVER {name}", factor * step.array.size * step.array.shape[-1], "fp32"
    return "kernel", 0, "fp32"


def _convolution(step: Instruction, name: str) -> tuple[str, float, str]:
    """Whichever of the three it computes, cuDNN names them as the forward pass does."""
    first, second = (operand.array for operand in step.operands[:2])
    kind, output, filters = {
        "convBackwardFilter": ("filter gradient", second, step.array),
        "convBackwardInput": ("input gradient", first, second),
    }.get(name, ("forward", step.array, second))
    axes = re.split("_|->", step.attribute(r"dim_labels=([^\s,]+)"))
    groups = int(step.attribute(r"feature_group_count=(\d+)") or 1)
    inputs, outputs = (filters.shape[axes[1].index(axis)] for axis in "io")
    if kind == "forward" and "stride=" not in step.attributes and inputs > 1:
        image, window, result = map(_sides, axes, (first, filters, output))
        # A filter's gradient in disguise slides a batch of whole maps, and gives a small result.
        if image != result and math.prod(window) > max(math.prod(result), 9):
            kind = "map-sized forward"
    is_narrow = groups > 1 and min(inputs, outputs // groups) < _LEAST_TENSOR_WIDTH
    flops = 2 * output.size * filters.size // outputs
    return f"cuDNN {kind}", flops, "fp32" if is_narrow else _unit(step)


def _sides(labels: str, array: Array) -> list[int]:
    return [size for axis, size in sorted(zip(labels, array.shape, strict=True)) if axis.isdigit()]
