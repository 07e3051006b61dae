"""Text generation with a KV cache, for Hugging Face decoders and encoder-decoders."""
