"""Work that is not written as a recipe: batch scripts, lists of commands and Megatron-LM's CI files.

Each becomes ordinary stages, so nothing after this knows where a stage came from.
"""
