"""Architectures as data, and the one builder that turns them into plain PyTorch modules."""
