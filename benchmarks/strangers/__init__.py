"""Trained models as strangers would hand them over, each with data and its task's own measure.

To add one, describe it as a `Stranger` in the file of its family, and name it here. Nothing in this
package uses trtsmith, and each file imports its framework only when it needs it.
"""

from strangers import (
    ddpm,
    detr,
    dinov2,
    efficientnet,
    gpt2,
    magika,
    masked_words,
    mpnet,
    next_tokens,
    ocr,
    reranker,
    resnet,
    swin,
    t5,
    timm_classifiers,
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
    "albert": masked_words.ALBERT,
    "t5-encoder": t5.ENCODER,
    "magika": magika.MAGIKA,
    "convnext": timm_classifiers.CONVNEXT,
    "regnet": timm_classifiers.REGNET,
    "pythia": next_tokens.PYTHIA,
    "mpnet": mpnet.MPNET,
    "wav2vec2-prose": wav2vec2.ON_PROSE,
    "densenet": timm_classifiers.DENSENET,
    "inception": timm_classifiers.INCEPTION,
    "mobilenet": timm_classifiers.MOBILENET,
    "smollm2": next_tokens.SMOLLM2,
    "modernbert": masked_words.MODERNBERT,
    "ddpm-onnx": ddpm.DDPM_AS_ONNX,
}
