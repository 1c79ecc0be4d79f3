"""Six pipelines as people write them, for `pipelines.py`. On the CPU they are smaller."""

import contextlib
import random
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from torch import nn

from trtsmith.core.files import cache_folder
from trtsmith.core.staging import Staging

SENTENCES = (Path(__file__).parents[1] / "examples/sentences.txt").read_text().splitlines()
MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass
class Pipeline:
    target: Any
    run: Callable[[], Any]
    networks: list[nn.Module]  # What an expert would give to torch.compile.
    about: str
    before_compiling: Callable[[], Any] = lambda: None  # What else that expert would do.


@dataclass(frozen=True)
class Setting:
    device: str
    dtype: torch.dtype

    def size(self, on_gpu, on_cpu):
        return on_cpu if self.device == "cpu" else on_gpu

    def place(self, thing):
        return thing.to(self.device, self.dtype)


def texts(count):
    """Texts of one to three sentences."""
    chance = random.Random(0)
    return [" ".join(chance.sample(SENTENCES, chance.randint(1, 3))) for _ in range(count)]


def tokenizer(longest):
    import tokenizers
    import transformers

    words = sorted({word for line in SENTENCES for word in line.split()})
    vocabulary = {word: index for index, word in enumerate(["[PAD]", "[UNK]", *words])}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="[PAD]", unk_token="[UNK]", model_max_length=longest
    )


def bert_config(setting):
    import transformers

    width, layers = setting.size((768, 6), (64, 2))
    return transformers.BertConfig(
        vocab_size=1000,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_labels=8,
    )


def diffusion(setting):
    import diffusers
    import transformers

    widths, side, steps = setting.size(((128, 256), 32, 20), ((32, 32), 8, 4))
    text = transformers.CLIPTextConfig(
        vocab_size=1000,
        hidden_size=widths[1],
        intermediate_size=4 * widths[1],
        num_hidden_layers=setting.size(4, 1),
        num_attention_heads=4,
        bos_token_id=0,
        eos_token_id=2,
    )
    unet = diffusers.UNet2DConditionModel(
        sample_size=side,
        block_out_channels=widths,
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=widths[1],
    )
    levels = setting.size((32, 64, 128, 128), (32, 32))
    vae = diffusers.AutoencoderKL(
        block_out_channels=levels,
        down_block_types=("DownEncoderBlock2D",) * len(levels),
        up_block_types=("UpDecoderBlock2D",) * len(levels),
    )
    scheduler = diffusers.DDIMScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        clip_sample=False,
        steps_offset=1,
    )
    networks = vae.eval(), transformers.CLIPTextModel(text).eval(), unet.eval()
    pipe = diffusers.StableDiffusionPipeline(
        *networks[:2], tokenizer(77), unet, scheduler, None, None, requires_safety_checker=False
    ).to(setting.device, setting.dtype)
    pipe.set_progress_bar_config(disable=True)
    return Pipeline(
        pipe,
        lambda: pipe(SENTENCES[0], num_inference_steps=steps, output_type="np").images,
        [pipe.text_encoder, pipe.unet, pipe.vae.decoder],
        f"StableDiffusionPipeline, random weights, {steps} steps, {side << len(levels) - 1} pixels",
    )


def classification(setting):
    import transformers

    model = transformers.BertForSequenceClassification(config := bert_config(setting))
    pipe = transformers.pipeline(
        "text-classification",
        model=setting.place(model.eval()),
        tokenizer=tokenizer(512),
        device=setting.device,
    )
    inputs = texts(setting.size(32, 8))
    return Pipeline(
        pipe,
        lambda: pipe(inputs, batch_size=setting.size(8, 4)),
        [pipe.model],
        f"a pipeline of transformers, a random BERT of {config.num_hidden_layers} layers, "
        f"{len(inputs)} texts in {setting.size(4, 2)} batches",
    )


def sentences(setting):
    import transformers
    from sentence_transformers import SentenceTransformer

    try:
        model, weights = SentenceTransformer(MINI_LM, local_files_only=True), MINI_LM
    except OSError:
        with tempfile.TemporaryDirectory() as folder:
            transformers.BertModel(bert_config(setting)).save_pretrained(folder)
            tokenizer(512).save_pretrained(folder)
            model, weights = SentenceTransformer(folder), "a random BERT"
    setting.place(model)
    inputs, batch = texts(setting.size(128, 8)), setting.size(32, 4)
    return Pipeline(
        model,
        lambda: model.encode(inputs, batch_size=batch),
        [model[0].auto_model],
        f"SentenceTransformer.encode, {weights}, {len(inputs)} texts in batches of {batch}",
    )


def scene(side, seed, device):
    """A picture with a red or green box or disc in most of its quarters, and what they are."""
    chance, half = random.Random(seed), side // 2
    noise = torch.Generator().manual_seed(seed)
    picture = (0.2 * torch.rand(3, side, side, generator=noise)).to(device)
    y, x = torch.meshgrid(*[torch.arange(side, device=device)] * 2, indexing="ij")
    boxes, labels, masks = [], [], []
    for quarter in chance.sample(range(4), chance.randint(2, 4)):
        radius, label = chance.randint(half // 5, half * 2 // 5), chance.randint(1, 2)
        cx, cy = (n * half + chance.randint(radius, half - radius - 1) for n in divmod(quarter, 2))
        box = ((x - cx).abs() < radius) & ((y - cy).abs() < radius)
        masks.append(box if label == 1 else (x - cx) ** 2 + (y - cy) ** 2 < radius**2)
        picture[label - 1] += 0.8 * masks[-1]
        boxes.append([cx - radius, cy - radius, cx + radius, cy + radius])
        labels.append(label)
    return picture, {
        "boxes": torch.tensor(boxes, dtype=torch.float32, device=device),
        "labels": torch.tensor(labels, device=device),
        "masks": torch.stack(masks).to(torch.uint8),
    }


@torch.enable_grad()
def teach(model, side, steps, device):
    """With random weights, all boxes tie, and any rounding picks others."""
    optimizer = torch.optim.AdamW(model.train().parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-4, total_steps=steps)
    for step in range(steps):
        pictures, truths = zip(*(scene(side, 2 * step + n, device) for n in (0, 1)), strict=True)
        sum(model(list(pictures), list(truths)).values()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def mask_rcnn(setting):
    from torchvision.models import detection

    backbone, side, steps = setting.size(("resnet50", 512, 250), ("resnet18", 96, 120))
    fewer = dict(rpn_post_nms_top_n_test=50, box_batch_size_per_image=16)  # noqa: C408
    body = detection.backbone_utils.resnet_fpn_backbone(
        backbone_name=backbone, weights=None, norm_layer=nn.BatchNorm2d, trainable_layers=5
    )
    model = detection.MaskRCNN(body, 3, min_size=side, max_size=side, **setting.size({}, fewer))
    model.to(setting.device)
    (file := cache_folder("benchmarks") / f"mask-rcnn-{backbone}.pt").parent.mkdir(
        parents=True, exist_ok=True
    )
    with FileLock(f"{file}.lock"):  # All contenders get the same weights.
        if not file.exists():
            teach(model, side, steps, setting.device)
            with Staging() as staging:
                torch.save(model.state_dict(), staging.path(file))
    model.eval().load_state_dict(torch.load(file, weights_only=True))
    pictures = [scene(side, 10_000 + seed, setting.device)[0] for seed in range(3)]

    def run():  # Its boxes need FP32, so its FP16 is autocast.
        narrow = setting.dtype != torch.float32
        with torch.autocast(setting.device, setting.dtype) if narrow else contextlib.nullcontext():
            return [model([picture])[0] for picture in pictures]

    heads = model.roi_heads
    return Pipeline(
        model,
        run,
        [model.backbone, model.rpn.head, heads.box_head, heads.mask_head],
        f"torchvision's Mask R-CNN with a {backbone}, trained for {steps} steps on drawn shapes, "
        f"{len(pictures)} pictures of {side} pixels, one at a time",
    )


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        layers = [[nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)] for _ in range(2)]
        self.body = nn.Sequential(*layers[0], nn.ReLU(), *layers[1])

    def forward(self, x):
        return torch.relu(x + self.body(x))


class WithSciPy(nn.Module):
    """Finds a map of edges, smooths it with SciPy, and classifies the picture with that."""

    def __init__(self, width, depth):
        super().__init__()

        def trunk(channels, stride):
            stem = nn.Conv2d(channels, width, stride, stride)
            return [stem, *(Residual(width) for _ in range(depth))]

        self.edges = nn.Sequential(*trunk(3, 4), nn.Conv2d(width, 1, 1), nn.Sigmoid())
        pool = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 100)
        self.classifier = nn.Sequential(*trunk(4, 1), *pool)

    def forward(self, pictures):
        from scipy import ndimage

        edges = self.edges(pictures).float().cpu().numpy()
        smooth = torch.from_numpy(ndimage.gaussian_filter(edges, (0, 0, 1, 1))).to(pictures)
        return self.classifier(torch.cat([nn.functional.avg_pool2d(pictures, 4), smooth], 1))


def with_scipy(setting):
    width, depth, side = setting.size((64, 8, 256), (8, 2, 32))
    model = setting.place(WithSciPy(width, depth).eval())
    pictures = setting.place(torch.randn(4, 1, 3, side, side))
    return Pipeline(
        model,
        lambda: [model(each) for each in pictures],
        [model],
        f"two random networks of {depth} residual blocks around SciPy, 4 pictures of {side} pixels",
    )


class Streaming(nn.Module):
    """Reads sound in chunks. It keeps the last frames as context, and a recurrent state."""

    def __init__(self, width, depth):
        super().__init__()
        self.frames = nn.Sequential(
            nn.Conv1d(1, width, 160, 160), nn.GELU(), nn.Conv1d(width, width, 1), nn.GELU()
        )
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)
        self.cell, self.head = nn.GRUCell(width, width), nn.Linear(width, 32)
        self.register_buffer("context", torch.zeros(1, 48, width))
        self.register_buffer("hidden", torch.zeros(1, width))

    def reset(self):
        self.context, self.hidden = torch.zeros_like(self.context), torch.zeros_like(self.hidden)

    def forward(self, chunk):
        frames = torch.cat([self.context, self.frames(chunk).transpose(1, 2)], 1)
        self.context = frames[:, -48:].clone()
        self.hidden = self.cell(self.encoder(frames)[:, -1], self.hidden)
        return self.head(self.hidden)


def streaming(setting):
    width, depth, count = setting.size((256, 8, 25), (16, 2, 5))
    model = setting.place(Streaming(width, depth).eval())
    chunks = setting.place(torch.randn(count, 1, 1, 2560))

    def run():
        model.reset()
        return torch.cat([model(chunk) for chunk in chunks])

    def keep_state(*_):  # A CUDA graph's next replay overwrites it.
        model.context, model.hidden = model.context.clone(), model.hidden.clone()

    def before_compiling():
        torch.backends.mha.set_fastpath_enabled(False)  # Inductor cannot see into that operator.
        model.register_forward_hook(keep_state)

    about = f"a random transformer of {depth} layers with context and a GRU, {count} chunks"
    return Pipeline(model, run, [model], about, before_compiling)


KNOWN_PIPELINES = {
    "diffusers": diffusion,
    "transformers": classification,
    "sentence-transformers": sentences,
    "mask-rcnn": mask_rcnn,
    "scipy": with_scipy,
    "streaming": streaming,
}
