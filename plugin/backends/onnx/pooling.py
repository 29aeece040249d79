"""Pooling in ONNX, which has no segmented sum, and runs a Loop or a scatter far too slowly.

Bags are padded to one length, gathered, and added up by a matrix product. Where padding would waste too much,
they are first sorted into classes of similar length. See docs/onnx.md.
"""

from dataclasses import dataclass

import onnx

DOMAIN, OPSET = "recexport", 18
CLASSES = 6  # a bag is padded by at most this root of the longest one's length
MOST_WASTE, FEW_SLOTS = 3, 4096
CHUNKS, CACHED_ELEMENTS = 8, 2**20


@dataclass(frozen=True)
class Pooling:
    """One kind of pooling: a function of (table, [scales], ids, offsets, [weights]). The table ends with zeros."""

    dim: int
    dtype: int  # of the result, as ONNX numbers them
    quantized: bool
    weighted: bool
    maximum: bool

    @property
    def name(self) -> str:
        return "Pool_" + "_".join(str(int(field)) for field in vars(self).values())

    @property
    def _tables(self) -> str:
        return "table, scales" if self.quantized else "table"

    def _function(self, name: str, inputs: str, body: str) -> onnx.FunctionProto:
        numbers = {"zero": 0, "one": 1, "most_waste": MOST_WASTE, "few_slots": FEW_SLOTS, "chunks": CHUNKS}
        numbers["cached_slots"] = CACHED_ELEMENTS // max(self.dim, 1)
        constants = [f"{name} = Constant<value_int={number}>()" for name, number in numbers.items()]
        axes = {"first": 0, "second": 1, "last": -1, "end": 2**62}
        constants += [f"{name} = Constant<value_ints=[{number}]>()" for name, number in axes.items()]
        return onnx.parser.parse_function(
            f'<domain: "{DOMAIN}", opset_import: ["": {OPSET}, "{DOMAIN}": 1]> '
            f"{name} ({self._tables}, {inputs}{', weights' * self.weighted}) => (pooled) "
            f"{{ {' '.join(constants)} {body} }}"
        )

    def _padded(self, starts: str, lengths: str) -> str:
        weights = ", some_weights" * self.weighted
        return f"{DOMAIN}.{self.name}_padded({self._tables}, some_ids, {starts}, {lengths}{weights})"

    def _scale_and_bias(self, ids: str) -> str:
        """They lie side by side in a flat tensor, since GatherElements is several times as fast as Gather."""
        return f"""
            at_scale = Add({ids}, {ids})  narrow_scale = GatherElements(scales, at_scale)
            at_bias = Add(at_scale, one)  narrow_bias = GatherElements(scales, at_bias)
            scale = Cast<to=1>(narrow_scale)  bias = Cast<to=1>(narrow_bias)
        """

    def _padded_function(self) -> onnx.FunctionProto:
        """`ids` starts with that of the table's row of zeros, which is what a slot past its bag's end reads."""
        # Slots are laid out [width, bags] at first: broadcasting is slow along a short last axis.
        body = """
            longest = ReduceMax<keepdims=0>(lengths)  width = Max(longest, one)  past = Add(width, one)
            counted = Range(one, past, one)  slots = Unsqueeze(counted, second)
        """
        if self.maximum:  # reads the bag's last row again instead
            body += """
                within = Min(slots, lengths)  reached = Add(within, starts)  inside = Greater(lengths, zero)
            """
        else:
            body += "reached = Add(slots, starts)  inside = LessOrEqual(slots, lengths) "
        scaled = self.quantized or self.weighted
        body += f"""
            mask = Cast<to=7>(inside)  by_slot = Mul(reached, mask)
            grid = {"Transpose" if scaled else "Identity"}(by_slot)  shape = Shape(grid)
            positions = Reshape(grid, last)  flat_ids = GatherElements(ids, positions)
            row_ids = Reshape<allowzero=1>(flat_ids, shape)  rows = Gather(table, row_ids)
        """
        if self.maximum:
            body += "pooled = ReduceMax<keepdims=0>(rows, first)"
        elif scaled:
            body += self._scaled_sum()
        else:  # one long product, where ReduceSum would go element by element
            body += f"""
                height = Unsqueeze(width, first)  rest = Shape<start=1>(rows)  breadth = ReduceProd(rest)
                sizes = Concat<axis=0>(height, breadth)  layers = Reshape<allowzero=1>(rows, sizes)
                unit = Cast<to={self.dtype}>(one)  row_shape = Concat<axis=0>(second, height)
                ones = Expand(unit, row_shape)
                sums = MatMul(ones, layers)  pooled = Reshape<allowzero=1>(sums, rest)
            """
        return self._function(f"{self.name}_padded", "ids, starts, lengths", body)

    def _scaled_sum(self) -> str:
        """A product for each bag. Codes are never decoded: their scales are the factors."""
        body, factors, terms = "", "scale", "bias"
        if self.quantized:
            body += self._scale_and_bias("flat_ids") + "values = Cast<to=1>(rows) "
        if self.weighted:
            body, factors = body + "shares = GatherElements(weights, positions) ", "shares"
        if self.quantized and self.weighted:
            body, factors, terms = body + "factors = Mul(shares, scale)  terms = Mul(shares, bias) ", "factors", "terms"
        body += f"""
            factor_rows = Reshape<allowzero=1>({factors}, shape)  left = Unsqueeze(factor_rows, second)
            products = MatMul(left, {"values" if self.quantized else "rows"})
        """
        if not self.quantized:
            return body + "pooled = Squeeze(products, second)"
        return f"""{body}
            term_rows = Reshape<allowzero=1>({terms}, shape)  shift = ReduceSum(term_rows, second)
            sums = Squeeze(products, second)  pooled = Add(sums, shift)
        """

    def _one_each(self) -> str:
        """Each bag has one id."""
        body, result = "picked = Gather(table, ids) ", "picked"
        if self.quantized:
            body += self._scale_and_bias("ids")
            body += """
                codes = Cast<to=1>(picked)  each_scale = Unsqueeze(scale, second)  each_bias = Unsqueeze(bias, second)
                scaled = Mul(codes, each_scale)  decoded = Add(scaled, each_bias)
            """
            result = "decoded"
        if self.weighted:
            body, result = body + f"each = Unsqueeze(weights, second)  shared = Mul({result}, each)", "shared"
        return f"one_each () => ({result}) {{ {body} }}"

    def _by_chunks(self) -> str:
        """A part of the bags at a time, so that its rows are still in the cache when they are added."""
        steps = ["per_chunk = Div(bags, chunks)  step = Unsqueeze(per_chunk, first)  cut_0 = Identity(first)"]
        for at in range(CHUNKS):
            cut = f"cut_{at}, cut_{at + 1}"
            steps += [f"cut_{at + 1} = " + ("Identity(end)" if at == CHUNKS - 1 else f"Add(cut_{at}, step)")]
            steps += [f"starts_{at} = Slice(starts, {cut})  lengths_{at} = Slice(lengths, {cut})"]
            steps += [f"chunk_{at} = {self._padded(f'starts_{at}', f'lengths_{at}')}"]
        chunks = ", ".join(f"chunk_{at}" for at in range(CHUNKS))
        return f"by_chunks () => (joined) {{ {' '.join(steps)} joined = Concat<axis=0>({chunks}) }}"

    def _by_classes(self) -> str:
        """Class i has the bags that are longer than longest ** (i / CLASSES), and in no later class."""
        steps = ["real = Cast<to=1>(lengths)  top = Cast<to=1>(width)  over_0 = GreaterOrEqual(lengths, zero)"]
        for at in range(CLASSES):
            power = (at + 1) / CLASSES if at < CLASSES - 1 else 2.0
            steps += [
                f"power_{at} = Constant<value_float={power}>()  edge_{at} = Pow(top, power_{at})",
                f"over_{at + 1} = Greater(real, edge_{at})  in_{at} = Xor(over_{at}, over_{at + 1})",
                f"found_{at} = NonZero(in_{at})  bags_{at} = Squeeze(found_{at}, first)",
                f"its_starts_{at} = GatherElements(starts, bags_{at})",
                f"its_lengths_{at} = GatherElements(lengths, bags_{at})",
                f"class_{at} = {self._padded(f'its_starts_{at}', f'its_lengths_{at}')}",
            ]
        classes, bags = (", ".join(f"{stem}_{at}" for at in range(CLASSES)) for stem in ("class", "bags"))
        return f"""by_classes () => (restored) {{ {" ".join(steps)}
            sorted = Concat<axis=0>({classes})  order = Concat<axis=0>({bags})
            places = Range(zero, bags, one)  back = ScatterElements(places, order, places)
            restored = Gather(sorted, back) }}"""

    def functions(self) -> list[onnx.FunctionProto]:
        body = f"""
            starts = Slice(offsets, first, last)  ends = Slice(offsets, second, end)  lengths = Sub(ends, starts)
            longest = ReduceMax<keepdims=0>(lengths)  width = Max(longest, one)
            bags = Size(lengths)  count = Size(ids)  padded = Mul(bags, width)
            short = Equal(width, one)  full = Equal(bags, count)  one_hot = And(short, full)
            pooled = If<then_branch = {self._one_each()}, else_branch = ragged () => (any_size) {{
                table_rows = Shape<end=1>(table)  zero_row = Sub(table_rows, one)
                some_ids = Concat<axis=0>(zero_row, ids)
                {"before = Constant<value_ints=[1, 0]>()  some_weights = Pad(weights, before)" * self.weighted}
                needed = Max(count, bags)  worthwhile = Mul(needed, most_waste)  allowed = Max(worthwhile, few_slots)
                even = LessOrEqual(padded, allowed)  cached = LessOrEqual(padded, cached_slots)
                any_size = If<else_branch = {self._by_classes()}, then_branch = evenly () => (even_result) {{
                    even_result = If<else_branch = {self._by_chunks()}, then_branch = at_once () => (whole) {{
                        whole = {self._padded("starts", "lengths")}
                    }}>(cached)
                }}>(even)
            }}>(one_hot)
        """
        return [self._padded_function(), self._function(self.name, "ids, offsets", body)]
