"""The settings that Stan records in comments, and the rows that they rule out as draws."""

import re
from collections.abc import Iterable, Mapping

from cvmc.core.errors import InputError

_SETTING = re.compile(r"#\s*(\w+)\s*=(.*)")


def settings_in(comments: Iterable[str]) -> dict[str, str]:
    """The ``# key = value`` lines. Of a repeated key, the first is kept."""
    settings: dict[str, str] = {}
    for comment in comments:
        if found := _SETTING.match(comment):
            # A spreadsheet pads every line with separators.
            settings.setdefault(found[1], found[2].replace("(Default)", "").strip(" \t\r,;"))
    return settings


def rows_before_draws(settings: Mapping[str, str], place: str) -> int:
    """The saved warm-up iterations, or the mean that heads a variational sample."""
    if "stan_version_major" in settings and settings.get("method") == "variational":
        return 1
    is_saved = settings.get("save_warmup", "").lower() in ("1", "true")
    if not is_saved or settings.get("algorithm", "").lower() == "fixed_param":
        return 0
    warmup, thin = settings.get("num_warmup", settings.get("warmup", "")), settings.get("thin", "1")
    if not re.fullmatch(r"[0-9]{1,15}/[1-9][0-9]{0,15}", f"{warmup}/{thin}"):
        raise InputError(
            f"{place} has saved warm-up rows, but its comments give num_warmup as {warmup!r} and "
            f"thin as {thin!r}, so the draws cannot be told from them. Use the file as Stan "
            "wrote it."
        )
    return -(-int(warmup) // int(thin))
