"""Keras's and TensorFlow's models and files as sources."""

import models
import numpy as np
import pytest

import trtsmith
from trtsmith import BuildError, InputError

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")
pytestmark = pytest.mark.frameworks

INPUTS = {"z_image": models.random(3, 9, 7, 3), "a_code": models.random(3, 2, seed=1)}
OPTIONS = {"shapes": {"z_image": "1:2:4,4:8:12,4:8:12,3"}, "batch": "1:2:4"}


def network(library=keras):
    """Its inputs are not in alphabetical order, and its GELU needs an operator that ONNX lacks."""
    layers = library.layers
    image, code = library.Input((None, None, 3), name="z_image"), library.Input((2,), name="a_code")
    x = layers.Dropout(0.5)(
        layers.BatchNormalization()(layers.Conv2D(2, 3, activation="gelu")(image))
    )
    pooled = layers.GlobalAveragePooling2D(name="pooled")(x)
    return library.Model([image, code], [layers.Add(name="total")([pooled, code]), pooled])


def assert_computes(result, model):
    assert [spec.name for spec in result.inputs] == list(INPUTS)
    outputs = models.reference(result.path, **INPUTS).values()
    for expected in model(list(map(tf.constant, INPUTS.values())), training=False):
        assert min(models.error(output, expected.numpy()) for output in outputs) < 1e-5


def test_a_live_model_is_built_and_timed():
    model = network()
    result = trtsmith.build(model, "m.engine", save_onnx="m.onnx", targets=["sm86"], **OPTIONS)
    assert [spec.name for spec in result.inputs + result.outputs] == [*INPUTS, "total", "pooled"]
    rows = trtsmith.bench(model, "m.onnx", seconds=0.02, batches=[2], **OPTIONS).rows
    assert rows[0].ran_on.startswith("TensorFlow") and 0 < rows[1].error < 1e-2


@pytest.mark.parametrize("library", ["keras", "tf_keras"])
@pytest.mark.parametrize("file", ["m.keras", "m.h5"])
def test_files_of_keras_2_and_3(library, file):
    (model := network(pytest.importorskip(library))).save(file)
    assert_computes(trtsmith.export(file, "m.onnx", **OPTIONS), model)


def test_a_saved_model_keeps_its_input_order():
    (model := network()).export("saved", verbose=False)
    assert_computes(trtsmith.export("saved", "m.onnx", **OPTIONS), model)


@pytest.mark.parametrize("saved", [False, True])
def test_a_grouped_convolution_which_keras_gives_to_xla(saved):
    model = keras.Sequential([keras.Input((8, 8, 8)), keras.layers.Conv2D(8, 3, groups=4)])
    if saved:
        model.export("saved", verbose=False)
    result = trtsmith.export("saved" if saved else model, "m.onnx", batch="1:2:4")
    assert result.verification.passed


def test_a_frozen_graph():
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, 4], name="x")
        tf.nn.relu(x @ tf.constant(weight := models.random(4, 3)), name="y")
    tf.io.write_graph(graph, ".", "frozen.pb", as_text=False)
    trtsmith.export("frozen.pb", "m.onnx", batch="1:2:4", opset=15)
    x = models.random(3, 4, seed=2)
    assert models.error(models.reference("m.onnx", x=x)["y"], np.maximum(x @ weight, 0)) < 1e-6


def test_an_operator_with_no_onnx_form_is_named():
    class Gamma(tf.Module):
        def __call__(self, x):
            return tf.math.lgamma(x * x + 1)

    with pytest.raises(BuildError, match="tf2onnx has no ONNX form for Lgamma"):
        trtsmith.export(Gamma(), "m.onnx", shapes={"x": "2,3"})


def test_a_lambda_layer_needs_the_flag():
    keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: x * 2)]).save("m.h5")
    with pytest.raises(InputError, match=r"Lambda layer.*--allow-pickle"):
        trtsmith.export("m.h5", "m.onnx", batch=2)


def test_ids_stay_within_a_small_table():
    model = keras.Model(ids := keras.Input((6,), dtype="int32"), keras.layers.Embedding(5, 4)(ids))
    assert trtsmith.export(model, "m.onnx", batch="1:2:4").verification.error == 0


def test_a_stateful_layer_is_carried_and_left_as_it_was():
    x, layer = (
        keras.Input(batch_shape=(1, 4, 3)),
        keras.layers.LSTM(8, stateful=True, name="memory"),
    )
    trtsmith.export(model := keras.Model(x, layer(x)), "m.onnx", precision="fp32")
    assert not any(np.any(state.numpy()) for state in layer.states)
    sequence = trtsmith.load("m.onnx").sequence()
    for chunk in models.random(3, 1, 4, 3):
        np.testing.assert_allclose(sequence(chunk)["memory"], model(chunk), atol=1e-5)
    np.testing.assert_allclose(sequence.state["state.memory.1"], layer.states[1].numpy(), atol=1e-5)
