"""Escaping of untrusted text, such as file contents, for output to a terminal."""


def escape_text(text: str) -> str:
    """Return `text` with each unprintable character, such as ESC, as a Python escape sequence."""
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in text
    )
