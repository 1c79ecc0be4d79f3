"""The pipelines of transformers and diffusers, on ONNX Runtime."""

import numpy as np
import pytest
from live import error, places, rehearse, torch

pytestmark = pytest.mark.frameworks


@pytest.fixture
def pipelines():
    pytest.importorskip("transformers")
    import whole_pipelines

    torch.manual_seed(0)
    return whole_pipelines


def test_a_pipeline_of_transformers(pipelines):
    case = pipelines.classification(pipelines.Setting("cpu", torch.float32))
    pipe, texts = case.target, pipelines.texts(8)[::-1]
    batch = pipe.tokenizer(texts[:4], padding=True, return_tensors="pt")
    expected, whole = pipe(texts, batch_size=4), pipe.model(**batch)
    result = rehearse(pipe, case.run)
    assert places(result) == {"model": "onnxruntime"} and result.passed
    assert len(pipe.model(**batch, output_hidden_states=True).hidden_states) == 3
    for ours, theirs in zip(pipe(texts, batch_size=4), expected, strict=True):
        assert ours == {"label": theirs["label"], "score": pytest.approx(theirs["score"], 1e-2)}
    found, calls = pipe.model(**batch), result.parts[0].calls
    assert type(found) is type(whole) and found.keys() == whole.keys() and found.loss is None
    assert found[0] is found.logits and error(found.logits, whole.logits) < 1e-2
    assert (calls.on_engine, calls.fallbacks) == (3, {"arguments": 1})


def test_a_pipeline_of_diffusers(pipelines):
    pytest.importorskip("diffusers")
    case = pipelines.diffusion(pipelines.Setting("cpu", torch.float32))

    def picture():
        how = dict(num_inference_steps=3, output_type="np", generator=torch.manual_seed(3))
        return case.target(pipelines.SENTENCES[2], **how).images

    expected, result = picture(), rehearse(case.target, case.run)
    names = ["text_encoder", "unet", "vae.decoder", "vae.post_quant_conv"]
    assert places(result) == dict.fromkeys(names, "onnxruntime") and result.passed
    assert 0 < np.linalg.norm(picture() - expected) < 1e-2 * np.linalg.norm(expected)
    assert [part.calls.on_engine for part in result.parts] == [2, 3, 1, 1]
    result.restore()
    assert np.array_equal(picture(), expected)
