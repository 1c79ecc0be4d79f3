"""Models of the Hugging Face hub, and folders that its libraries saved."""
