"""Construction of ONNX graphs from numpy-like expressions."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from emocnn.utils.onnx_graph import OPSET_VERSION

# A str is a tensor's name. A float becomes a float32 constant, and an int an int64 constant.
type Operand = Symbol | str | np.ndarray | float | Sequence[int]

_IR_VERSION = 8
_MAX_INDEX = np.iinfo(np.int64).max


class GraphBuilder:
    """Appends nodes to ``graph``, an ``onnx.GraphProto``."""

    def __init__(self, graph: Any) -> None:
        self._root = self._scope = graph
        self._names = map("step{}".format, count())

    def add_node(self, operator: str, *operands: Operand, name: str = "", **attributes: Any) -> str:
        """Append a node with one output, and return that output's name."""
        inputs, name = list(map(self._get_name, operands)), name or next(self._names)
        outputs = [name, next(self._names)] if operator == "TopK" else [name]
        self._scope.node.append(helper.make_node(operator, inputs, outputs, **attributes))
        return name

    def apply(self, operator: str, *operands: Operand, **attributes: Any) -> Symbol:
        """Return the output of a new node."""
        return Symbol(self, self.add_node(operator, *operands, **attributes))

    def add_top_k(self, values: Symbol, k: Operand, **attributes: Any) -> tuple[Symbol, Symbol]:
        """Return the sorted values and the indices of a TopK node."""
        top = self.apply("TopK", values, k, **attributes)
        return top, Symbol(self, self._scope.node[-1].output[1])

    def add_loop(
        self,
        update_state: Callable[[Symbol, Symbol], Symbol],
        should_continue: Callable[[Symbol, Symbol], Symbol],
        initial_state: Symbol,
        state_type: int,
    ) -> Symbol:
        """Return the last state of a while loop. Both callbacks take an index and a 1-D state."""
        # Of the body's index, condition and state. Its outputs are the last two.
        types: list[Any] = [(TensorProto.INT64, []), (TensorProto.BOOL, []), (state_type, [None])]

        def add_condition(index: Symbol, state: Symbol) -> str:
            return should_continue(index, state).reshape().name

        def describe_tensors(*names: str) -> list[Any]:
            pairs = zip(names, types[-len(names) :], strict=True)
            return [helper.make_tensor_value_info(name, *type_) for name, type_ in pairs]

        condition = add_condition(self.apply("Identity", [0]), initial_state)
        inputs = [next(self._names) for _ in range(3)]
        body = helper.make_graph([], "loop", describe_tensors(*inputs), [])
        outer_scope, self._scope, index = self._scope, body, Symbol(self, inputs[0])
        state = update_state(index.reshape(1), Symbol(self, inputs[2]))
        body.output.extend(describe_tensors(add_condition(index + 1, state), state.name))
        self._scope = outer_scope
        return self.apply("Loop", "", condition, initial_state, body=body)

    def inline_graph(self, graph: Any, output_name: str, **inputs: Operand) -> Symbol:
        """Append the nodes of ``graph``, which has no subgraphs, and return one of its outputs."""
        prefix = next(self._names)
        input_names = {"": ""} | {name: self._get_name(value) for name, value in inputs.items()}
        for tensor in graph.initializer:  # A loop's body is copied, so weights stay outside it.
            self._root.initializer.append(tensor)
            self._root.initializer[-1].name = f"{prefix}/{tensor.name}"
        for original in graph.node:
            (node := self._scope.node.add()).CopyFrom(original)
            node.ClearField("name")
            for names in (node.input, node.output):
                names[:] = [input_names.get(name, f"{prefix}/{name}") for name in names]
        return Symbol(self, f"{prefix}/{output_name}")

    def _get_name(self, operand: Operand) -> str:
        if isinstance(operand, Symbol | str):
            return operand if isinstance(operand, str) else operand.name
        array = np.asarray(operand)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self._scope.initializer.append(numpy_helper.from_array(array, name := next(self._names)))
        return name


def _define_operator(operator: str) -> Callable[[Symbol, Operand], Symbol]:
    return lambda left, right: left.apply(operator, right)


class Symbol:
    """A tensor of a graph under construction. Sizes and slice bounds have the shape (1,).

    Unlike in numpy, the operands of an operator must have the same type, and ``//`` truncates.
    """

    def __init__(self, builder: GraphBuilder, name: str) -> None:
        self.builder, self.name = builder, name

    __add__, __sub__, __mul__ = map(_define_operator, ("Add", "Sub", "Mul"))
    __truediv__, __floordiv__, __mod__ = map(_define_operator, ("Div", "Div", "Mod"))
    __lt__, __le__ = map(_define_operator, ("Less", "LessOrEqual"))
    __gt__, __ge__ = map(_define_operator, ("Greater", "GreaterOrEqual"))
    __and__, __or__, __matmul__ = map(_define_operator, ("And", "Or", "MatMul"))
    equals, at_least, at_most = map(_define_operator, ("Equal", "Max", "Min"))

    def __invert__(self) -> Symbol:
        return self.apply("Not")

    def __getitem__(self, key: slice | Operand) -> Symbol:
        """Slice or gather along the first axis."""
        if not isinstance(key, slice):
            return self.apply("Gather", key)
        bounds = key.start or 0, _MAX_INDEX if key.stop is None else key.stop, 0, key.step or 1
        return self.apply("Slice", *map(_to_vector, bounds))

    @property
    def length(self) -> Symbol:
        return self.apply("Shape", end=1)

    def apply(self, operator: str, *operands: Operand, **attributes: Any) -> Symbol:
        return self.builder.apply(operator, self, *operands, **attributes)

    def reduce(self, operation: str, axis: int = 0) -> Symbol:
        """Apply ``Reduce<operation>``, and keep ``axis`` with a size of 1."""
        if operation == "Sum":
            return self.apply("ReduceSum", [axis])
        return self.apply(f"Reduce{operation}", axes=[axis])

    def reshape(self, *shape: int) -> Symbol:
        return self.apply("Reshape", np.array(shape, np.int64))

    def to_float(self) -> Symbol:
        return self.apply("Cast", to=TensorProto.FLOAT)

    def to_int(self) -> Symbol:
        return self.apply("Cast", to=TensorProto.INT64)

    def to_range(self) -> Symbol:
        return self.builder.apply("Range", 0, self.reshape(), 1)

    def concat(self, *others: Operand, axis: int = 0) -> Symbol:
        return self.apply("Concat", *others, axis=axis)

    def find_nonzero(self) -> Symbol:
        return self.apply("NonZero").apply("Squeeze", [0])

    def pad(
        self,
        before: Operand,
        after: Operand,
        *value: Operand,
        rank: int = 1,
        mode: str = "constant",
    ) -> Symbol:
        """Pad the first of ``rank`` axes. A constant ``value`` defaults to zero."""
        others = [[0]] * (rank - 1)
        widths = _to_vector(before), *others, _to_vector(after), *others
        return self.apply("Pad", self.builder.apply("Concat", *widths, axis=0), *value, mode=mode)

    def subtract_mean(self, axis: int = 0) -> Symbol:
        return self - self.reduce("Mean", axis)

    def compute_variance(self, axis: int = 0) -> Symbol:
        centered = self.subtract_mean(axis)
        return (centered * centered).reduce("Mean", axis)

    def split_frames(self, frame_length: int, hop_length: int) -> Symbol:
        """Return the complete frames of a signal, with shape (frames, ``frame_length``)."""
        starts = ((self.length - frame_length) // hop_length + 1).to_range() * hop_length
        return self[starts.reshape(-1, 1) + np.arange(frame_length)]

    def compute_power_spectra(self, window: np.ndarray) -> Symbol:
        """Return the squared magnitudes of the real DFT of each row, after ``window``."""
        # A matrix product is accurate at any size. Runtimes fold the matrix, so it is not stored.
        size = len(window)
        products = self.builder.apply("Mul", np.arange(size)[:, None], np.arange(size // 2 + 1))
        angles, windowed = (products % size).to_float() * (2 * np.pi / size), self * window
        real, imaginary = windowed @ angles.apply("Cos"), windowed @ angles.apply("Sin")
        return real * real + imaginary * imaginary


def create_model(graph: Any) -> Any:
    """Return an ``onnx.ModelProto`` that imports only the standard operators."""
    opsets = [helper.make_opsetid("", OPSET_VERSION)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)


def _to_vector(value: Operand) -> Operand:
    return [value] if isinstance(value, int) else value
