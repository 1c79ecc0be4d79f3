"""Tiny random models of transformers that generate, and what the library writes with them."""

import numpy as np
import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

PAD, END, START = 0, 1, 2
LETTERS = [*"abcdefghijklmnopqrstuvwxyz.,:!?'", "Ġ", "Ċ"]
STEERING = ["<|en|>", "<|de|>", "<|translate|>", "<|transcribe|>", "<|notimestamps|>"]
WORDS = ["<pad>", "</s>", "<s>", *LETTERS, *STEERING]
NO_TIMESTAMPS = len(WORDS) - 1
RATE, WINDOW = 16000, 2  # A window of this Whisper has two seconds.
TEXTS = ["a cat", "the dog sleeps, doesn't it?", "no", "rain: all day!", "why not"]
CHAT = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}a:"

_LAYERS = dict(encoder_layers=1, decoder_layers=2, encoder_ffn_dim=32, decoder_ffn_dim=32)
_LAYERS |= dict(d_model=16, encoder_attention_heads=2, decoder_attention_heads=2, init_std=0.3)
_TOKENS = dict(pad_token_id=PAD, eos_token_id=END, bos_token_id=START, tie_word_embeddings=False)


def _tokenizer(ends=False):
    own = Tokenizer(models.BPE({word: index for index, word in enumerate(WORDS)}, []))
    own.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    own.decoder = decoders.ByteLevel()
    own.add_special_tokens([*WORDS[:3], *STEERING])
    if ends:
        own.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", END)])
    return tf.PreTrainedTokenizerFast(tokenizer_object=own, pad_token="<pad>", eos_token="</s>")


def _saved(folder, kind, config, *beside, **settings):
    torch.manual_seed(0)
    model = kind(config).eval()
    for name, value in settings.items():
        setattr(model.generation_config, name, value)
    model.generation_config._from_model_config = False
    for each in (model, *beside):
        each.save_pretrained(folder)
    return folder


def t5(folder):
    sizes = dict(d_model=16, d_kv=8, d_ff=32, num_layers=2, num_heads=2)
    config = tf.T5Config(vocab_size=len(WORDS), decoder_start_token_id=PAD, **sizes, **_TOKENS)
    rules = dict(forced_bos_token_id=5, forced_eos_token_id=END, min_length=6, num_beams=4)
    rules |= dict(no_repeat_ngram_size=2, begin_suppress_tokens=[6, 7], suppress_tokens=[PAD, 8])
    return _saved(folder, tf.T5ForConditionalGeneration, config, _tokenizer(True), **rules)


def llama(folder, **other):
    sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=2, initializer_range=0.2)
    heads = dict(num_attention_heads=4, num_key_value_heads=2)
    config = tf.LlamaConfig(vocab_size=len(WORDS), **sizes | other, **heads, **_TOKENS)
    (tokenizer := _tokenizer()).chat_template = CHAT
    return _saved(folder, tf.LlamaForCausalLM, config, tokenizer, repetition_penalty=1.3)


def whisper(folder):
    sizes = dict(num_mel_bins=8, max_source_positions=50 * WINDOW, max_target_positions=24)
    own = dict(decoder_start_token_id=START, begin_suppress_tokens=None)
    words = len(WORDS) + 50 * WINDOW + 1
    config = tf.WhisperConfig(vocab_size=words, **sizes, **own, **_LAYERS, **_TOKENS)
    tokens = {word: WORDS.index(word) for word in STEERING}
    return _saved(
        folder,
        tf.WhisperForConditionalGeneration,
        config,
        _tokenizer(),
        tf.WhisperFeatureExtractor(feature_size=8, chunk_length=WINDOW),
        is_multilingual=True,
        lang_to_id={word: tokens[word] for word in STEERING[:2]},
        task_to_id={word.strip("<|>"): tokens[word] for word in STEERING[2:4]},
        forced_decoder_ids=[[1, None], [2, tokens["<|transcribe|>"]]],
        no_timestamps_token_id=NO_TIMESTAMPS,
        max_initial_timestamp_index=10,
        suppress_tokens=[PAD, START, *list(tokens.values())[:-1]],
        begin_suppress_tokens=[END],
    )


def trocr(folder):
    sizes = dict(hidden_size=24, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
    encoder = tf.ViTConfig(image_size=16, patch_size=8, initializer_range=0.3, **sizes)
    layers = {name: value for name, value in _LAYERS.items() if not name.startswith("encoder")}
    decoder = tf.TrOCRConfig(vocab_size=len(WORDS), **layers | {"init_std": 0.6}, **_TOKENS)
    config = tf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(encoder, decoder)
    beside = _tokenizer(), tf.ViTImageProcessor(size={"height": 16, "width": 16})
    return _saved(
        folder, tf.VisionEncoderDecoderModel, config, *beside, decoder_start_token_id=START
    )


def sound(seconds, seed=0):
    times = np.arange(int(seconds * RATE)) / RATE
    loudness = 0.3 + 0.29 * np.sin(3 * times + seed)
    hiss = np.random.default_rng(seed).normal(0, 0.02, len(times))
    tune = np.sin((900 + 700 * seed) * times + 200 * np.sin(4 * times))
    return (loudness * (tune + hiss)).astype(np.float32)


def library_model(folder):
    return getattr(tf, tf.AutoConfig.from_pretrained(folder).architectures[0]).from_pretrained(
        folder
    )


def generated(folder, texts, most, chat=True):
    """Return what `generate` writes for each text by itself, and whether it has `most` tokens."""
    model, tokenizer, found = library_model(folder), tf.AutoTokenizer.from_pretrained(folder), []
    for text in texts:
        if chat and tokenizer.chat_template:
            messages = [{"role": "user", "content": text}] if isinstance(text, str) else text
            ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        else:
            ids = tokenizer(text)["input_ids"]
        how = dict(max_new_tokens=most, num_beams=1, attention_mask=torch.ones(1, len(ids)).long())
        tokens = model.generate(torch.tensor([ids]), **how)[0].tolist()
        added = tokens[1 if model.config.is_encoder_decoder else len(ids) :]
        is_cut = len(added) == most and (
            added[-1] != END or model.generation_config.forced_eos_token_id is not None
        )
        found.append((tokenizer.decode(added, skip_special_tokens=True), is_cut))
    return found
