"""Local models: loading, prefix packing, sampling, chat and embeddings."""
