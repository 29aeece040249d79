"""Runs a TensorRT network with torch on the CPU, layer by layer and in the types that the network declares.

So it shows what Torch-TensorRT's converters made of a graph. It says nothing of TensorRT's kernels.
"""

import functools
import itertools
import math

import numpy as np
import torch
import torch.nn.functional as F

TYPES = {"FLOAT": torch.float32, "HALF": torch.float16, "BF16": torch.bfloat16, "BOOL": torch.bool}
TYPES |= {"INT64": torch.int64, "INT32": torch.int32, "INT8": torch.int8}
LAYERS = {}


def layer_of(kind, interface=None):
    """The function takes the layer, as its own class, and the values of its inputs."""

    def register(function):
        LAYERS[kind] = interface or kind.title().replace("_", ""), function
        return function

    return register


def dims_in(mask):
    return [dim for dim in range(mask.bit_length()) if mask >> dim & 1]


def tensor_of(weights):
    return torch.tensor(weights if isinstance(weights, np.ndarray) else weights.numpy())


def of_one_type(*tensors):
    assert len({each.dtype for each in tensors}) == 1, "TensorRT converts no operand by itself"
    return tensors


layer_of("CONSTANT")(lambda layer: tensor_of(layer.weights).reshape(list(layer.shape)))
layer_of("CAST")(lambda layer, x: x)
layer_of("IDENTITY")(lambda layer, x: x)
layer_of("SHAPE")(lambda layer, x: torch.tensor(x.shape, dtype=torch.int64))
layer_of("SELECT")(lambda layer, mask, a, b: torch.where(mask, *of_one_type(a, b)))
layer_of("CONCATENATION")(lambda layer, *parts: torch.cat(of_one_type(*parts), layer.axis))
layer_of("SOFTMAX", "SoftMax")(lambda layer, x: x.softmax(*dims_in(layer.axes)))
layer_of("SQUEEZE")(lambda layer, x, dims: x.squeeze(dims.reshape(-1).tolist()))
layer_of("TOPK", "TopK")(lambda layer, x: x.topk(layer.k, *dims_in(layer.axes), largest=layer.op.name == "MAX"))


@layer_of("UNSQUEEZE")
def _(layer, x, dims):
    return functools.reduce(torch.unsqueeze, sorted((dims.reshape(-1) % (x.dim() + dims.numel())).tolist()), x)


@layer_of("ELEMENTWISE", "ElementWise")
def _(layer, a, b):
    name, _ = layer.op.name.lower(), of_one_type(a, b)
    if name == "div":
        return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")
    if name == "floor_div":
        return (a / b).floor() if a.is_floating_point() else a // b
    names = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum", "equal": "eq"}
    return getattr(torch, f"logical_{name}" if name in ("and", "or", "xor") else names.get(name, name))(a, b)


@layer_of("UNARY")
def _(layer, x):
    name = layer.op.name.lower()
    return getattr(torch, {"recip": "reciprocal", "not": "logical_not"}.get(name, name))(x)


@layer_of("ACTIVATION")
def _(layer, x):
    alpha, beta = layer.alpha, layer.beta
    with_parameters = {
        "leaky_relu": lambda: F.leaky_relu(x, alpha),
        "elu": lambda: F.elu(x, alpha),
        "selu": lambda: beta * F.elu(x, alpha),
        "clip": lambda: x.clamp(alpha, beta),
        "hard_sigmoid": lambda: (alpha * x + beta).clamp(0, 1),
        "softplus": lambda: alpha * torch.log((beta * x).exp() + 1),
        "gelu_erf": lambda: F.gelu(x),
        "gelu_tanh": lambda: F.gelu(x, approximate="tanh"),
    }
    name = layer.type.name.lower()
    return with_parameters[name]() if name in with_parameters else getattr(torch, name)(x)


@layer_of("MATRIX_MULTIPLY")
def _(layer, a, b):
    of_one_type(a, b)
    assert a.is_floating_point() and a.dtype != torch.float16  # TensorRT might then sum in fp16
    left = {"NONE": a, "TRANSPOSE": a.transpose(-1, -2 % a.dim()), "VECTOR": a.unsqueeze(-2)}[layer.op0.name]
    right = {"NONE": b, "TRANSPOSE": b.transpose(-1, -2 % b.dim()), "VECTOR": b.unsqueeze(-1)}[layer.op1.name]
    return (left @ right).squeeze([dim for dim, op in ((-2, layer.op0), (-1, layer.op1)) if op.name == "VECTOR"])


@layer_of("SHUFFLE")
def _(layer, x, shape=None):
    def permuted(tensor, order):
        return tensor.permute([order[dim] for dim in range(tensor.dim())])

    x = permuted(x, layer.first_transpose)
    if (shape := layer.reshape_dims if shape is None else shape.tolist()) is not None:
        x = x.reshape([size or (x.shape[dim] if layer.zero_is_placeholder else 0) for dim, size in enumerate(shape)])
    return permuted(x, layer.second_transpose)


@layer_of("REDUCE")
def _(layer, x):
    reduce = {"SUM": torch.sum, "AVG": torch.mean, "MAX": torch.amax, "MIN": torch.amin, "PROD": torch.prod}
    for dim in reversed(dims_in(layer.axes)):
        x = reduce[layer.op.name](x, dim, keepdim=layer.keep_dims)
    return x


@layer_of("NORMALIZATION")
def _(layer, x, scale, bias):
    if layer.num_groups > 1:
        scale, bias = (each.repeat_interleave(x.shape[1] // each.shape[1], 1) for each in (scale, bias))
        return F.group_norm(x, layer.num_groups, eps=layer.epsilon) * scale + bias
    variance, mean = torch.var_mean(x, dims_in(layer.axes), correction=0, keepdim=True)
    return (x - mean) / (variance + layer.epsilon).sqrt() * scale + bias


@layer_of("SCALE")
def _(layer, x):
    shape = [-1 if dim == layer.channel_axis else 1 for dim in range(x.dim())]
    given = zip((layer.scale, layer.shift, layer.power), (1, 0, 1))
    scale, shift, power = (tensor_of(each).view(shape) if each.size else neutral for each, neutral in given)
    return (x * scale + shift) ** power


@layer_of("GATHER")
def _(layer, x, index):
    assert layer.mode.name in ("DEFAULT", "ELEMENT") and not layer.num_elementwise_dims
    index = index.long()
    return x.gather(layer.axis, index) if layer.mode.name == "ELEMENT" else x[(*[slice(None)] * layer.axis, index)]


@layer_of("SCATTER")
def _(layer, x, index, updates):
    of_one_type(x, updates)
    if layer.mode.name == "ELEMENT":
        return x.scatter(layer.axis, index.long(), updates)
    return x.index_put(index.long().unbind(-1), updates)


@layer_of("SLICE")
def _(layer, x, starts=None, sizes=None, steps=None, filler=None):
    given = zip((starts, sizes, steps), ("start", "shape", "stride"))
    bounds = [getattr(layer, name) if tensor is None else tensor.tolist() for tensor, name in given]
    for dim, (start, size, step) in enumerate(zip(*bounds)):
        index, end = torch.arange(size) * step + start, x.shape[dim]
        inside = index.clamp(0, end - 1)
        outside = {"STRICT_BOUNDS": index, "WRAP": index % max(end, 1), "REFLECT": 2 * inside - index}
        x = x.index_select(dim, outside.get(layer.mode.name, inside))
        if layer.mode.name == "FILL":
            is_inside = (index == inside).view(-1, *[1] * (x.dim() - dim - 1))
            x = torch.where(is_inside, *of_one_type(x, x.new_zeros(()) if filler is None else filler.reshape(())))
    return x


@layer_of("FILL")
def _(layer, shape=None, start=None, steps=None):
    assert layer.operation.name == "LINSPACE"
    shape = list(layer.shape) if shape is None else shape.tolist()
    start, steps = (torch.as_tensor(layer.alpha), torch.as_tensor(layer.beta)) if start is None else (start, steps)
    return (torch.tensor(np.indices(shape)).movedim(0, -1) * steps).sum(-1) + start


def _padded(layer, x, value):
    widths = zip(reversed(list(layer.pre_padding)), reversed(list(layer.post_padding)))
    return F.pad(x, [*itertools.chain(*widths)], value=value)


@layer_of("CONVOLUTION")
def _(layer, x, weight=None, bias=None):
    shape = layer.num_output_maps, -1, *layer.kernel_size_nd
    weight = tensor_of(layer.kernel).view(shape) if weight is None else weight
    bias = tensor_of(layer.bias) if bias is None and layer.bias.size else bias
    convolve = {4: F.conv2d, 5: F.conv3d}[x.dim()]
    return convolve(_padded(layer, x, 0), weight, bias, [*layer.stride_nd], 0, [*layer.dilation_nd], layer.num_groups)


@layer_of("POOLING")
def _(layer, x):
    window, stride = list(layer.window_size_nd), list(layer.stride_nd)
    if layer.type.name == "MAX":
        return F.max_pool2d(_padded(layer, x, -math.inf), window, stride)
    mean = F.avg_pool2d(_padded(layer, x, 0), window, stride)
    share = F.avg_pool2d(_padded(layer, torch.ones_like(x), 0), window, stride)
    return mean / share if layer.average_count_excludes_padding else mean


def evaluated(network, inputs):
    import tensorrt

    makers = {}
    for layer in map(network.get_layer, range(network.num_layers)):
        makers |= {layer.get_output(at).name: layer for at in range(layer.num_outputs)}
    values = {network.get_input(at).name: tensor for at, tensor in enumerate(inputs)}
    kinds = {name: tensorrt.ILayer.type.fget(layer).name for name, layer in makers.items()}

    def value_of(tensor):
        if tensor is None or tensor.name in values:
            return tensor and values[tensor.name]
        layer, (interface, function) = makers[tensor.name], LAYERS[kinds[tensor.name]]
        layer.__class__ = getattr(tensorrt, f"I{interface}Layer")
        results = function(layer, *[value_of(layer.get_input(at)) for at in range(layer.num_inputs)])
        for at, result in enumerate([results] if torch.is_tensor(results) else results):
            values[layer.get_output(at).name] = result.to(TYPES[layer.get_output(at).dtype.name])
        return values[tensor.name]

    for layer in makers.values():  # from the front, so that the recursion stays shallow
        value_of(layer.get_output(0))
    return [value_of(network.get_output(at)) for at in range(network.num_outputs)]


def run_networks_on_the_cpu(monkeypatch):
    """From now on `compile(dense="tensorrt")` builds real plans, and a call evaluates the network behind each.

    Returns the list of the plans that are loaded.
    """
    from recexport.backends.devices import CPU
    from recexport.backends.staged import executable
    from recexport.backends.staged.placement import Targets
    from recexport.backends.tensorrt.library import Library

    convert, build, latest, networks, loaded = Library.convert, Library.build, [], {}, []

    def converting(*arguments):
        latest[:] = [convert(*arguments)]
        return latest[0]

    def building(*arguments):
        plan = build(*arguments)
        networks[plan] = latest[0]  # which owns the network's memory
        return plan

    def loading(library, plan, module):
        loaded.append(plan)
        return lambda *inputs: evaluated(networks[plan].ctx.net, inputs)

    for name, function in (("convert", converting), ("build", building), ("load", loading)):
        monkeypatch.setattr(Library, name, function)
    monkeypatch.setattr(executable, "place", lambda *_: Targets(CPU, CPU, "tensorrt"))
    return loaded
