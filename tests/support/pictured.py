"""Small models that take pictures, and pictures for them."""

import models
import numpy as np
import onnx
from PIL import Image

from trtsmith.runtime import cuda
from trtsmith.tasks.contract import decoded_samples, decoded_task

# The sides of a model's input, and how pictures are fitted to them.
WAYS = [
    ("24,32", {}),
    ("24,32", {"resample": "opencv", "bgr": True, "mean": (0.4, 0.5, 0.6), "std": 0.2}),
    ("24,24", {"fit": "crop", "resample": "bicubic", "short_side": 28}),
    ("24,32", {"fit": "crop"}),
    ("32,32", {"fit": "letterbox"}),
    ("8:32:32,8:32:32", {"fit": "letterbox", "multiple": 8, "resample": "bilinear"}),
    ("12,16:32:64", {"fit": "aspect", "mean": (0.2, 0.5, 0.8), "std": 0.5, "bgr": True}),
    ("8:32:48,8:32:48", {"fit": "aspect", "multiple": 8}),
    ("8:32:48,8:32:48", {"fit": "aspect", "short_side": 24, "resample": "bilinear"}),
]


def photo(height, width, seed=0):
    """Smooth patches of colour, with grain."""
    random = np.random.default_rng(seed)
    patches = Image.fromarray(random.integers(0, 224, (7, 9, 3), np.uint8))
    smooth = np.asarray(patches.resize((width, height), Image.Resampling.BILINEAR))
    return smooth + random.integers(0, 32, smooth.shape, np.uint8)


def with_metadata(path, **metadata):
    model = onnx.load(path)
    onnx.helper.set_model_props(model, {key: str(value) for key, value in metadata.items()})
    onnx.save(model, path)
    return path


_EXTRAS = {"pose": [(64, 0), (64, 0), (1, 0)] * 2, "obb": [(3, -0.7)], "segment": [(2, -1)] * 4}


def detector(path="model.onnx", batch="N", bias=-2.5, **metadata):
    """Three classes on a 64x64 picture, in YOLOv8's layout, with Ultralytics' metadata.

    For the `task` pose it has two key points, for obb an angle, and for segment four prototypes.
    """
    scales, starts = np.reshape(_EXTRAS.get(metadata.get("task"), ()), (-1, 2)).T
    width, has_masks = 7 + len(scales), metadata.get("task") == "segment"
    centres = np.stack(np.meshgrid(np.arange(16), np.arange(16))).reshape(2, 256) * 4 + 2
    saved = models.save(
        f"""(float[{batch},3,64,64] images) => (float[{batch},{width},256] output0{f", float[{batch},4,16,16] output1" * has_masks}) {{
            centred = Sub(images, half)
            cells = Conv <strides = [4, 4]> (centred, w, b)
            flat = Reshape(cells, shape)  shares = Sigmoid(flat)
            scaled = Mul(shares, scale)  output0 = Add(scaled, offset)
            {"output1 = Conv <strides = [4, 4]> (centred, p)" * has_masks}
        }}""",
        path,
        half=0.45,
        w=models.random(width, 3, 4, 4, scale=0.8),
        **{"p": models.random(4, 3, 4, 4, seed=1)} if has_masks else {},
        b=[0.0, 0, 0, 0, bias, bias, bias, *0 * scales],
        shape=[0, width, 256],
        scale=np.array([4.0, 4, 16, 16, 1, 1, 1, *scales])[:, None],
        offset=np.vstack(
            [centres, np.full((2, 256), 16.0), np.zeros((3, 256)), starts[:, None].repeat(256, 1)]
        ),
    )
    names = {0: "cat", 1: "dog", 2: "bird"}
    usual = {"task": "detect", "stride": 32, "imgsz": [64, 64], "names": names}
    return with_metadata(saved, **usual | metadata)


def classifier(path="model.onnx"):
    return models.save(
        """(float[N,3,16,16] x) => (float[N,7] logits) {
            centred = Sub(x, half)  flat = Flatten(centred)  logits = MatMul(flat, w)
        }""",
        path,
        half=0.45,
        w=models.random(768, 7, scale=0.5),
    )


def segmenter(path="model.onnx", classes=3):
    """It gives its scores at half the size."""
    return models.save(
        f"""(float[N,3,32,32] x) => (float[N,{classes},16,16] y) {{
            centred = Sub(x, half)  y = Conv <strides = [2, 2]> (centred, w)
        }}""",
        path,
        half=0.45,
        w=models.random(classes, 3, 2, 2),
    )


def reader(path="model.onnx"):
    """Five CTC classes for each four columns of a line that is 8 high."""
    return models.save(
        """(float[N,3,8,W] x) => (float[N,T,5] y) {
            centred = Sub(x, half)  steps = Conv <strides = [1, 4]> (centred, w)
            flat = Squeeze(steps, rows)  turned = Transpose <perm = [0, 2, 1]> (flat)
            y = Softmax(turned)
        }""",
        path,
        half=0.45,
        w=models.random(5, 3, 8, 4),
        rows=[2],
    )


def passing_on(shape, path="model.onnx"):
    """Its output is its input, so that a test can say what the model finds."""
    return models.save(f"(float[{shape}] x) => (float[{shape}] y) {{ y = Identity(x) }}", path)


def answers(outputs, steps):
    return list(map(decoded_task(steps.decode).answer, decoded_samples(outputs, steps)))


def constant_model(**outputs):
    """A model of 64x64 pictures that gives these whatever it sees."""
    listed = ", ".join(f"float{list(a.shape)} {name}" for name, a in outputs.items())
    nodes = " ".join(f"{name} = Add({name}_values, nothing)" for name in outputs)
    return models.save(
        f"""(float[1,3,64,64] x) => ({listed}) {{
            mean = ReduceMean <keepdims = 0> (x)  nothing = Mul(mean, zero)  {nodes}
        }}""",
        zero=0.0,
        **{f"{name}_values": np.float32(a) for name, a in outputs.items()},
    )


def made(engine, deferred):
    """Return what an input that is prepared on the GPU writes there."""
    worker, size = engine._workers[0], int(np.prod(deferred.shape))
    with engine._context:
        result, address = engine._pinned.take((size,), deferred.dtype)
        deferred.write(address, worker.stream, worker.spare)
        cuda.check(cuda.driver.cuStreamSynchronize(worker.stream))
    return result.reshape(deferred.shape).copy()
