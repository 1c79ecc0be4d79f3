"""From texts, recordings and pictures to what a bundle writes for them."""
