"""Trained models as strangers would hand them over, each with data and its task's own measure.

To add one, describe it as a `Stranger` in the file of its family, and name it here. Nothing in this
package uses trtsmith, and each file imports its framework only when it needs it.
"""

from strangers import (
    albert,
    ddpm,
    detr,
    dinov2,
    efficientnet,
    gpt2,
    magika,
    mpnet,
    ocr,
    pythia,
    reranker,
    resnet,
    small_classifiers,
    swin,
    t5,
    vit,
    wav2vec2,
    whisper,
)

MODELS = {
    "ocr-detector": ocr.DETECTOR,
    "ocr-recogniser": ocr.RECOGNISER,
    "ocr-direction": ocr.DIRECTION,
    "detr": detr.DETR,
    "dinov2": dinov2.DINOV2,
    "whisper-encoder": whisper.ENCODER,
    "distilgpt2": gpt2.DISTILGPT2,
    "ddpm": ddpm.DDPM,
    "wav2vec2": wav2vec2.WAV2VEC2,
    "vit": vit.VIT,
    "resnet18": resnet.RESNET,
    "reranker": reranker.RERANKER,
    "efficientnet": efficientnet.EFFICIENTNET,
    "swin": swin.SWIN,
    "albert": albert.ALBERT,
    "t5-encoder": t5.ENCODER,
    "magika": magika.MAGIKA,
    "convnext": small_classifiers.CONVNEXT,
    "regnet": small_classifiers.REGNET,
    "pythia": pythia.PYTHIA,
    "mpnet": mpnet.MPNET,
    "wav2vec2-prose": wav2vec2.ON_PROSE,
    "ddpm-onnx": ddpm.DDPM_AS_ONNX,
}
