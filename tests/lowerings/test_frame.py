import numpy as np
from lowering import assert_builds, assert_same, one_node
from models import random

import trtsmith
from trtsmith.tensorrt.layers import MARK


def test_a_definition_in_the_standard_serves_as_a_rule():
    inputs = {"x": random(3, 5), "labels": np.array([1, 4, 0])}
    assert_same(*one_node("SoftmaxCrossEntropyLoss", inputs, reduction="sum"))


def test_a_form_is_lowered_further_and_reported_once():
    inputs = {"x": random(3, 5), "labels": np.array([1, 4, 0])}
    result = assert_builds(*one_node("SoftmaxCrossEntropyLoss", inputs, reduction="none"))
    (repair,) = result.repairs
    assert repair.name == "lowering" and "SoftmaxCrossEntropyLoss in 'node'" in repair.description
    assert MARK not in repair.description
    facts = trtsmith.inspect("lowered.onnx", shapes={"x": (3, 5), "labels": (3,)})
    assert facts.is_ready and facts.repairs == result.repairs
