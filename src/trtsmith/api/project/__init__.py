"""The project file of `make`, and which of its models have to be built."""
