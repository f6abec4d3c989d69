"""Durations, sizes and counts. Each parser raises ValueError with the cause and the remedy."""

from __future__ import annotations

import math
import re

from ...protocol.resources import GPU_DIGITS

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_MEGABYTES = {"K": 1 / 1024, "M": 1, "G": 1024, "T": 1024**2}
_LEAST_OF_A_GPU = 0.01
_NUMBER = r"[0-9]{1,12}(?:\.[0-9]{1,9})?"


def parse_duration(text: str) -> float:
    text = text.strip()
    if re.fullmatch(_NUMBER, text):
        raise ValueError(f'"{text}" could be seconds or minutes. Write {text}s or {text}m.')
    if found := re.fullmatch(r"([0-9]{1,6}):([0-5][0-9])", text):
        raise ValueError(f'"{text}" could be hours or minutes. Write {found[1]}h{found[2]}m or {found[1]}m{found[2]}s.')
    if found := re.fullmatch(r"(?:([0-9]{1,5})-)?([0-9]{1,6}):([0-5][0-9]):([0-5][0-9])", text):
        seconds = float(
            sum(int(part or 0) * unit for part, unit in zip(found.groups(), (86400, 3600, 60, 1), strict=True))
        )
    elif re.fullmatch(rf"(?:{_NUMBER} ?[smhd] ?)+", text):
        seconds = sum(float(amount) * _SECONDS[unit] for amount, unit in re.findall(rf"({_NUMBER}) ?([smhd])", text))
    else:
        raise ValueError(f'"{text}" is not a duration. Write it like 90s, 30m, 2h, 1d, 1:30:00 or 2-00:00:00.')
    if seconds <= 0:
        raise ValueError(f'"{text}" is zero. Write 1s or more, or leave the key out.')
    return seconds


def parse_memory(text: str) -> int:
    """In MB. Units are powers of 1024, as in Slurm."""
    text = text.strip()
    if re.fullmatch(_NUMBER, text):
        raise ValueError(f'"{text}" has no unit. Write {text}M or {text}G.')
    found = re.fullmatch(rf"({_NUMBER}) ?([KMGT])(?:i?B|i)?", text, re.I | re.A)
    if not found or float(found[1]) == 0:
        raise ValueError(f'"{text}" is not an amount of memory. Write it like 512M or 8G.')
    return math.ceil(float(found[1]) * _MEGABYTES[found[2].upper()])


def parse_count(text: str, least: int = 0) -> int:
    if not re.fullmatch(r"[0-9]{1,15}", text.strip().replace("_", "")) or int(text.replace("_", "")) < least:
        raise ValueError(f'"{text}" is not a whole number of {least} or more. Write one, such as {max(least, 1)}.')
    return int(text.replace("_", ""))


def parse_gpus(text: str) -> float:
    """A whole number, or a part of one GPU, to three digits."""
    if not re.fullmatch(r"[0-9]{0,15}\.[0-9]{1,20}", text.strip()):
        try:
            return parse_count(text)
        except ValueError:
            raise ValueError(f'"{text}" is not a number of GPUs. Write it like 2, or like 0.25 to share one.') from None
    amount = float(text)
    if amount.is_integer():
        return int(amount)
    if not _LEAST_OF_A_GPU <= amount < 1:
        raise ValueError(f'"{text}" is neither a whole number of GPUs nor a part of one, from {_LEAST_OF_A_GPU} up.')
    return float("0." + text.strip().partition(".")[2][:GPU_DIGITS])  # rounded down, so that three thirds fit


def parse_flag(text: str) -> bool:
    if text.lower() not in ("true", "false", "yes", "no", "on", "off"):
        raise ValueError(f'"{text}" is neither true nor false. Write one of those.')
    return text.lower() in ("true", "yes", "on")
