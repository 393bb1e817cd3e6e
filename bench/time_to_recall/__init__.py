"""Recall against training time, for our models, implicit's ALS and a plain PyTorch LightGCN."""
