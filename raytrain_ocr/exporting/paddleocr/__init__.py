"""Export in PaddleOCR's format, which RapidOCR takes too. docs/export.md describes it."""

HEIGHT = 48  # That of every input.
STRIDE = 8  # The pixels for each frame. With fewer, RapidOCR would split words between letters.
