"""The `synthetic` source, which renders lines of text.

`source` collects their text and packs them, and `writing` saves them as files. `rendering` makes
each line: `texts` chooses its text, and `fonts` a font. `plain` draws clean print. For the other
styles, `typesetting` draws the line and `worn` degrades it.
"""
