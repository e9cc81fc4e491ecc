"""Translates a peer's dictionary, and the direction of text that its name implies."""

import unicodedata
from typing import Any

from raytrain_ocr.config import DataConfig
from raytrain_ocr.data.text_files import read_dictionary
from raytrain_ocr.interop.peer_file import PeerFile
from raytrain_ocr.interop.recipes import find_dictionary

# The peers use this alphabet if the config has no dictionary.
_DEFAULT_ALPHABET = "0123456789abcdefghijklmnopqrstuvwxyz"


def translate_direction(peer: PeerFile, given: str | None, tokens: list[str] | None) -> str | None:
    """Returns "rtl" if the peer reverses its predictions, and otherwise None.

    PaddleOCR and OpenOCR reverse them if the dictionary's path contains "arabic".
    """
    named, _ = find_dictionary(peer)
    # The peer never saw the path of --dictionary, so it counts only if its tokens are Arabic.
    is_arabic = any(unicodedata.bidirectional(token[0]) == "AL" for token in tokens or [])
    if "arabic" not in (named or "") and not ("arabic" in (given or "") and is_arabic):
        return None
    peer.notes.append(
        "Its dictionary's path contains arabic, so its text runs from right to left. Here the "
        "labels must be in reading order, as they are typed, and not reversed beforehand."
    )
    return "rtl"


def translate_dictionary(
    peer: PeerFile, data: dict[str, Any], given: str | None
) -> list[str] | None:
    """Sets `dictionary` and `space` in `data`. Returns the tokens, or None without the file."""
    named, space = find_dictionary(peer)
    declared = peer.take("model.head.out_channels", "common.num_classes")
    file = data["dictionary"] = given or (named and peer.find_file(named))
    if not file:
        peer.notes.append(
            "It has no dictionary, so it predicted only digits and lower case. Here the alphabet "
            "comes from the labels, and their case is kept."
        )
        return list(_DEFAULT_ALPHABET)
    data["space"] = space
    if file in peer.missing_files:
        if declared:
            peer.notes.append(
                f"Give --dictionary to check the {int(declared):,} classes it declares."
            )
        return None
    entries = read_dictionary(DataConfig(dictionary=file)) or []
    # The peers add a space even to a dictionary that has one.
    tokens = [*entries, " "] if space else entries
    if declared and int(declared) != len(tokens) + 1:
        raise peer.error(
            f"its {int(declared):,} classes contradict its dictionary: {len(entries):,} entries"
            f"{', a space' * space} and the blank make {len(tokens) + 1:,}. Such a model gives NaN "
            "from its first step. Fix num_classes or use_space_char."
        )
    return tokens
