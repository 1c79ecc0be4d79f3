"""Three pipelines that `accelerate` was not developed on, for `pipelines.py`."""

import torch
import trained
from PIL import Image
from whole_pipelines import SENTENCES, Pipeline, texts

DETR, RERANKER = "facebook/detr-resnet-50", "cross-encoder/ms-marco-MiniLM-L6-v2"


def detection(setting):
    import transformers

    height, width = setting.size((480, 640), (192, 256))
    pipe = transformers.pipeline(
        "object-detection", DETR, device=setting.device, dtype=setting.dtype
    )
    pipe.image_processor.size = {"shortest_edge": height, "longest_edge": width}
    crops = trained.pixels(3, height, width).transpose(0, 2, 3, 1)
    pictures = list(map(Image.fromarray, crops))
    about = f"transformers' object-detection pipeline, {DETR}, 3 photographs of {width}x{height}"
    return Pipeline(pipe, lambda: pipe(pictures), [pipe.model], about)


def reranking(setting):
    from sentence_transformers import CrossEncoder

    model, passages = setting.place(CrossEncoder(RERANKER)), texts(setting.size(64, 8))
    return Pipeline(
        model,
        lambda: model.predict([(SENTENCES[0], each) for each in passages], batch_size=16),
        [model[0].auto_model],
        f"CrossEncoder.predict, {RERANKER}, {len(passages)} pairs in batches of 16",
    )


def optical_flow(setting):
    from torchvision.models.optical_flow import raft_small

    model, side = raft_small().eval().to(setting.device), setting.size(256, 128)
    scene = torch.from_numpy(2 * trained.photos(1, side + 4) - 1).to(setting.device)
    first, second = scene[..., 4:, 4:].contiguous(), scene[..., :-4, :-4].contiguous()

    def run():  # Its coordinates need FP32, so its FP16 is autocast.
        with torch.autocast(setting.device, torch.half, setting.dtype == torch.half):
            return model(first, second)[-1]

    about = f"torchvision's small RAFT, random weights, 12 updates on {side} pixels"
    return Pipeline(
        model, run, [model.feature_encoder, model.context_encoder, model.update_block], about
    )


NEW_PIPELINES = {"detr": detection, "reranker": reranking, "raft": optical_flow}
