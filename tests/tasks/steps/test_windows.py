"""A volume that is larger than the model's input is read in blended windows."""

import tracemalloc

import models
import nibabel
import numpy as np
import pytest

import trtsmith

AFFINE = np.diag([-0.7, 0.7, 2.5, 1]) + np.eye(4, k=3) * 9


def network(classes=3, side="8,8,8"):
    """Its borders see zeros, so that each voxel's score depends on its window."""
    return models.save(
        f"(float[N,1,{side}] x) => (float[N,{classes},{side}] y) {{ y = Conv <pads = [1,1,1,1,1,1]> (x, w, b) }}",
        w=models.random(classes, 1, 3, 3, 3),
        b=models.random(classes),
    )


def scan(size, name="ct.nii.gz"):
    voxels = np.random.default_rng(0).integers(-400, 400, size, np.int16)
    nibabel.Nifti1Image(voxels, AFFINE).to_filename(name)
    return np.float32((voxels + 175) / 425).clip(0, 1)[None, None]


@pytest.mark.frameworks
@pytest.mark.ultralytics
@pytest.mark.parametrize(
    ("size", "overlap", "blend"),
    [
        ((21, 17, 30), None, None),
        ((5, 8, 19), 0.5, None),
        ((20, 3, 9), 0, "constant"),
        ((9, 9, 9), 0.9, None),
    ],
)
def test_the_blend_is_that_of_monai(size, overlap, blend):
    inferers, torch = pytest.importorskip("monai.inferers"), pytest.importorskip("torch")
    source, voxels = network(), scan(size)
    trtsmith.export(source, "m.onnx", batch="1:3:3", precision="fp32")
    theirs = inferers.sliding_window_inference(
        torch.tensor(voxels), 8, 4, lambda x: torch.tensor(models.reference(source, x=x.numpy())["y"]),
        0.25 if overlap is None else overlap, blend or "gaussian",
    )  # fmt: skip
    ours = trtsmith.run("m.onnx", "ct.nii.gz", window="-175,250", overlap=overlap, blend=blend)
    np.testing.assert_allclose(ours.arrays["y"], theirs.numpy(), atol=1e-4)


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("size", [(21, 17, 30), (8, 8, 8)])
def test_labels_are_taken_after_the_blend_and_keep_the_affine(on_gpu, size):
    source, _ = network(), scan(size)
    options = dict(data="ct.nii.gz", window=(-175, 250), batch="1:4:4", exact_budget=0)
    trtsmith.build(source, "m.engine", decode="mask", save_onnx="m.onnx", **options)
    trtsmith.run(source, "ct.nii.gz", "scores.nii", window=(-175, 250))
    model = "m.engine" if on_gpu else "m.onnx"
    trtsmith.run(model, "ct.nii.gz", "labels.nii.gz")
    labels, scores = nibabel.load("labels.nii.gz"), nibabel.load("scores.nii").get_fdata()
    assert labels.get_data_dtype() == np.uint8 and np.allclose(labels.affine, AFFINE)
    assert (
        len(np.unique(labels.dataobj)) > 1
        and (labels.get_fdata() == scores.argmax(3)).mean() > 0.99
    )
    (answer,) = trtsmith.stream(model, "ct.nii.gz")
    assert np.array_equal(answer["mask"], labels.dataobj) and trtsmith.verify(source, model).passed


def test_channels_may_come_last():
    source = models.save(
        "(float[1,4,4,4,1] x) => (float[1,4,4,4,2] y) { n = Neg(x)  y = Concat <axis = 4> (x, n) }"
    )
    voxels = scan((9, 6, 4))[0, 0]
    found = trtsmith.run(source, "ct.nii.gz", window=(-175, 250)).arrays["y"]
    np.testing.assert_allclose(found[0], np.stack([voxels, -voxels], 3), atol=1e-6)


def test_memory_does_not_hold_every_voxels_scores():
    scan((400, 24, 24))
    trtsmith.export(network(64), "m.onnx", batch=1, decode="mask", precision="fp32")
    tracemalloc.start()
    trtsmith.run("m.onnx", "ct.nii.gz", "labels.nii")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 400 * 24 * 24 * 64 * 4 / 5


def test_an_output_that_cannot_be_blended_is_refused():
    source = models.save(
        "(float[1,1,8,8,8] x) => (float[1,1,1,1,1] y) { y = GlobalAveragePool(x) }"
    )
    scan((9, 9, 9))
    with pytest.raises(trtsmith.InputError, match="'y' has no score for each voxel"):
        trtsmith.run(source, "ct.nii.gz")
