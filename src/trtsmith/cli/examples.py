"""The examples that each command's help begins with. A test parses every line."""

EXAMPLES = {
    "build": """\
trtsmith build model.onnx -o model.engine --batch 1:8:32 --data photos
trtsmith build models.py:make --weights last.pth --shape x=1:8:32,3,224,224 -o model.engine
trtsmith build model.onnx -o model.engine --precision int8 --data photos --metric logits=top1
trtsmith build hf://openai/whisper-base -o whisper.bundle --data clips""",
    "export": """\
trtsmith export models.py:make --weights last.pth --shape x=1:8:32,3,224,224 -o model.onnx
trtsmith export model.onnx -o half.onnx --precision fp16 --batch 1:8:32""",
    "run": """\
trtsmith run model.engine --data photos -o outputs.npz
trtsmith run whisper.bundle --data interview.mp3 -o interview.srt""",
    "serve": """\
trtsmith serve model.engine --port 8000""",
    "verify": """\
trtsmith verify model.engine
trtsmith verify model.onnx model.engine --data photos --report report.html""",
    "bench": """\
trtsmith bench model.onnx model.engine --batches 1,8,32""",
    "inspect": """\
trtsmith inspect model.engine
trtsmith inspect model.onnx --nodes""",
    "make": """\
trtsmith make
trtsmith make trtsmith.toml --only detector --force""",
    "doctor": """\
trtsmith doctor
trtsmith doctor --self-test report.html""",
    "package": """\
trtsmith package model.engine --triton repository --instances 2""",
}
