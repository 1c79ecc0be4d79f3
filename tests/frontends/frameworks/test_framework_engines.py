"""An engine from each framework, executed against outputs that the framework saved.

A GPU machine may lack the frameworks. Then run this file elsewhere first, with TRTSMITH_MODELS
naming a folder, and bring that folder along.
"""

import os
from pathlib import Path

import models
import numpy as np
import pytest

import trtsmith

pytestmark = pytest.mark.frameworks


def torch_network():
    torch = pytest.importorskip("torch")
    nn = torch.nn
    layers = nn.Conv2d(4, 8, 3), nn.GroupNorm(2, 8), nn.SiLU(), nn.ConvTranspose2d(8, 4, 2, 2)
    module = nn.Sequential(*layers)
    return module, lambda x: module(torch.from_numpy(x)).detach().numpy()


def paddle_network():
    paddle = pytest.importorskip("paddle")
    nn = paddle.nn
    layers = nn.Conv2D(4, 8, 3), nn.LeakyReLU(0.3), nn.Pad2D(1, value=1.5), nn.Conv2D(8, 4, 3)
    layer = nn.Sequential(*layers, nn.Upsample(scale_factor=2))
    return layer, lambda x: layer(paddle.to_tensor(x)).numpy()


def keras_network():
    keras = pytest.importorskip("keras")
    x = keras.Input((4, None, 16), name="input")
    y = keras.layers.LayerNormalization()(keras.layers.Conv2D(8, 3, activation="gelu")(x))
    model = keras.Model(x, keras.layers.UpSampling2D(interpolation="bilinear")(y))
    return model, lambda x: model(x).numpy()


@pytest.fixture(params=[torch_network, paddle_network, keras_network])
def saved(request, tmp_path):
    engine = Path(os.environ.get("TRTSMITH_MODELS", tmp_path), f"{request.param.__name__}.engine")
    if not engine.exists():
        model, run = request.param()
        trtsmith.build(model, engine, shapes={"input": "1:2:4,4,8:12:16,16"}, exact_budget=0)
        x = models.random(3, 4, 11, 16)
        np.savez(engine.with_suffix(".npz"), x=x, y=run(x))
    return engine, np.load(engine.with_suffix(".npz"))


def test_the_manifest_names_the_framework(saved):
    assert '"framework": null' not in Path(f"{saved[0]}.json").read_text()


@pytest.mark.gpu
def test_the_engine_gives_what_the_framework_gave(saved):
    with trtsmith.load(saved[0]) as engine:
        (output,) = engine(saved[1]["x"]).values()
        print(
            f"{engine.manifest['source']['framework']}: {models.error(output, saved[1]['y']):.1e}"
        )
    assert models.error(output, saved[1]["y"]) < 3e-3
