"""All knowledge of TensorRT's flavours: building, plan files and manifests."""
