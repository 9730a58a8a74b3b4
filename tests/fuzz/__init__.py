"""Differential fuzzing of stoker against eager Python and PyTorch. docs/fuzzing.md is its manual."""
