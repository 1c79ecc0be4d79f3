"""Models that take text or audio, and only count it, with their processors in their metadata."""

import json

import models
import pictured
import pytest


def counter(path="t.onnx", **processor):
    """`tokens` is a text's length, and `total` the sum of its ids: 1 for "a", and 2 for "b"."""
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "b": 2}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    models.save(
        """(int64[N,L] input_ids, int64[N,L] attention_mask) => (int64[N] tokens, int64[N] total) {
            tokens = ReduceSum<keepdims=0>(attention_mask, axis)
            total = ReduceSum<keepdims=0>(input_ids, axis) }""",
        path,
        axis=[1],
    )
    usual = dict(format_version=1, tokenizer=tokenizer.to_str(), longest=16, pads=True)
    return pictured.with_metadata(path, **{"trtsmith.processor": json.dumps(usual | processor)})


def listener(path="s.onnx", **processor):
    """`count` is the number of values that it was given, at 16 kHz."""
    pytest.importorskip("transformers")
    pytest.importorskip("av")
    models.save(
        "(float[1,T] input_values) => (int64[1] count) { count = Shape<start=1>(input_values) }",
        path,
    )
    usual = dict(format_version=1, extractor={"feature_extractor_type": "Wav2Vec2FeatureExtractor"})
    return pictured.with_metadata(path, **{"trtsmith.processor": json.dumps(usual | processor)})
