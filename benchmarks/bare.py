"""TensorRT's parser and builder with nothing around them: the baseline for `operators.py`."""

import functools


@functools.cache
def _tensorrt():
    import tensorrt_rtx as trt

    return trt, trt.Logger(trt.Logger.INTERNAL_ERROR)


def builds(path: str, inputs: dict) -> bool:
    """An input that is a shape gets the one value that the case has."""
    trt, logger = _tensorrt()
    builder = trt.Builder(logger)
    network, config = builder.create_network(0), builder.create_builder_config()
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(path):
        return False
    profile, needed = builder.create_optimization_profile(), False
    for tensor in map(network.get_input, range(network.num_inputs)):
        array = inputs.get(tensor.name)
        if array is None:
            continue
        if tensor.is_shape_tensor and array.dtype.kind == "i":
            profile.set_shape_input(tensor.name, *[array.ravel().tolist()] * 3)
            needed = True
        elif -1 in tuple(tensor.shape):
            profile.set_shape(tensor.name, *[array.shape] * 3)
            needed = True
    if needed:
        config.add_optimization_profile(profile)
    return builder.build_serialized_network(network, config) is not None
