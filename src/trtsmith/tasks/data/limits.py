"""The most that a user's file may hold. Real ones stay far below; past these, none is read."""

MAX_LINE = 1 << 24  # Characters. The longest novels have about half as many.
MAX_SCANNED = 1 << 20  # Characters of one text that the model's tokens may span.
MAX_AUDIO_SECONDS = 3600  # What a model gets at once. The rest of a file is never decoded.
MAX_SIDE = 65_535  # Pixels, as in JPEG.
MAX_PIXELS = 178_956_970  # Pillow's own limit.
MAX_ARRAY_BYTES = 8 << 30  # Of one call's input, or of a volume in FP32.
