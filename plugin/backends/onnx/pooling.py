"""Pooling in ONNX, which has no segmented sum, and runs a Loop or a scatter far too slowly.

Bags are padded to one length, gathered, and multiplied by their mask. Where padding would waste too much,
they are first sorted into classes of similar length. See docs/onnx.md.
"""

from dataclasses import dataclass

import onnx

DOMAIN, OPSET = "recexport", 18
CLASSES = 6  # a bag is padded by at most this root of the longest one's length
MOST_WASTE, FEW_SLOTS = 3, 4096
CHUNKS, CACHED_ELEMENTS = 16, 2**20


@dataclass(frozen=True)
class Pooling:
    """One kind of pooling: a function of (table, [scales, biases], ids, offsets, [weights])."""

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
        return "table, scales, biases" if self.quantized else "table"

    def _function(self, name: str, inputs: str, body: str) -> onnx.FunctionProto:
        numbers = {"zero": 0, "one": 1, "most_waste": MOST_WASTE, "few_slots": FEW_SLOTS, "chunks": CHUNKS}
        numbers["cached_slots"] = CACHED_ELEMENTS // max(self.dim, 1)
        constants = [f"{name} = Constant<value_int={number}>()" for name, number in numbers.items()]
        axes = {"first": 0, "second": 1, "last": -1, "end": 2**62}
        constants += [f"{name} = Constant<value_ints=[{number}]>()" for name, number in axes.items()]
        return onnx.parser.parse_function(
            f'<domain: "{DOMAIN}", opset_import: ["": {OPSET}, "{DOMAIN}": 1]> '
            f"{name} ({self._tables}, {inputs}{', weights' * self.weighted}) => (pooled) "
            f"{{ {' '.join(constants)} nothing = Cast<to={self.dtype}>(zero) {body} }}"
        )

    def _padded(self, starts: str, lengths: str) -> str:
        weights = ", some_weights" * self.weighted
        return f"{DOMAIN}.{self.name}_padded({self._tables}, some_ids, {starts}, {lengths}{weights})"

    def _padded_function(self) -> onnx.FunctionProto:
        """A slot past its bag's end reads the bag's last row again, which is in the cache."""
        # Slots are laid out [width, bags] at first: broadcasting is slow along a short last axis.
        body = """
            longest = ReduceMax<keepdims=0>(lengths)  width = Max(longest, one)
            counted = Range(zero, width, one)  slots = Unsqueeze(counted, second)
            final = Sub(lengths, one)  within = Min(slots, final)  by_slot = Add(within, starts)
            by_bag = Transpose(by_slot)  shape = Shape(by_bag)  positions = Reshape(by_bag, last)
            flat_ids = GatherElements(ids, positions)  row_ids = Reshape<allowzero=1>(flat_ids, shape)
            rows = Gather(table, row_ids)
        """
        if self.maximum:
            body += """
                most = ReduceMax<keepdims=0>(rows, second)  filled = Greater(lengths, zero)
                column = Unsqueeze(filled, second)  pooled = Where(column, most, nothing)
            """
            return self._function(f"{self.name}_padded", "ids, starts, lengths", body)
        body += "inside = Less(slots, lengths)  mask = Transpose(inside)  flat_mask = Reshape(mask, last) "
        if self.weighted:
            body += "given = GatherElements(weights, positions)  shares = Where(flat_mask, given, nothing) "
        else:
            body += f"shares = Cast<to={self.dtype}>(flat_mask) "
        if self.quantized:
            body += """
                scale = GatherElements(scales, flat_ids)  wide_scale = Cast<to=1>(scale)  factors = Mul(shares, wide_scale)
                bias = GatherElements(biases, flat_ids)  wide_bias = Cast<to=1>(bias)  terms = Mul(shares, wide_bias)
                term_rows = Reshape<allowzero=1>(terms, shape)  shift = ReduceSum(term_rows, second)
                values = Cast<to=1>(rows)
            """
        factors, values = ("factors", "values") if self.quantized else ("shares", "rows")
        body += f"""
            factor_rows = Reshape<allowzero=1>({factors}, shape)  left = Unsqueeze(factor_rows, second)
            products = MatMul(left, {values})  sums = Squeeze(products, second)
            pooled = {"Add(sums, shift)" if self.quantized else "Identity(sums)"}
        """
        return self._function(f"{self.name}_padded", "ids, starts, lengths", body)

    def _one_each(self) -> str:
        """Each bag has one id."""
        steps, result = ["picked = Gather(table, ids)"], "picked"
        if self.quantized:
            steps += ["codes = Cast<to=1>(picked)"]
            for name in ("scales", "biases"):
                steps += [f"{name}_1 = GatherElements({name}, ids)  {name}_2 = Cast<to=1>({name}_1)"]
                steps += [f"{name}_3 = Unsqueeze({name}_2, second)"]
            steps, result = [*steps, "scaled = Mul(codes, scales_3)  decoded = Add(scaled, biases_3)"], "decoded"
        if self.weighted:
            steps, result = [*steps, f"each = Unsqueeze(weights, second)  shared = Mul({result}, each)"], "shared"
        return f"one_each () => ({result}) {{ {' '.join(steps)} }}"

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
                after = Constant<value_ints=[0, 1]>()  some_ids = Pad(ids, after)
                {"some_weights = Pad(weights, after)" * self.weighted}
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
