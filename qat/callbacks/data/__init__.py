"""Training data for the callbacks: resumable loaders, and samples of what the network receives."""
