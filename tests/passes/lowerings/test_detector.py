"""torchvision's SSDlite, with its thresholds, its TopK for each class, and its suppression."""

import pytest

import trtsmith


@pytest.mark.gpu
@pytest.mark.timeout(600)
def test_ssdlite_executes_with_its_suppression():
    torch, vision = pytest.importorskip("torch"), pytest.importorskip("torchvision")
    torch.manual_seed(0)
    pictures = torch.nn.functional.interpolate(torch.rand(4, 3, 10, 10), 320, mode="bilinear")
    model = vision.models.detection.ssdlite320_mobilenet_v3_large(
        weights_backbone=None, num_classes=3, detections_per_img=50
    )
    for module in model.modules():  # Untrained, it would fade to ties or magnify any rounding.
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = None
            torch.nn.init.constant_(module.weight, 0.5)
            torch.nn.init.constant_(module.bias, 0.75)
    with torch.no_grad():
        model.head(list(model.train().backbone(2 * pictures - 1).values()))
    names = dict(input_names=["images"], output_names=["boxes", "scores", "labels"])
    torch.onnx.export(model.eval(), (pictures[:1],), "m.onnx", dynamo=False, **names)
    result = trtsmith.build("m.onnx", "m.engine", data=pictures.numpy(), search_seconds=20)
    assert result.verification.engine_executed and result.verification.agreements["boxes"] >= 0.95
    with trtsmith.load(result.path) as engine:
        outputs = engine(pictures[:1].numpy())
    assert [each.shape for each in outputs.values()] == [(50, 4), (50,), (50,)]
