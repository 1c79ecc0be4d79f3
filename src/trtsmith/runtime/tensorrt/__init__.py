"""All that knows how TensorRT's flavours differ, and how to read what they say."""
