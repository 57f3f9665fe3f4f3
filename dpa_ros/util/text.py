"""Other people's text, made fit to show."""


def printable(text: str) -> str:
    """With escapes for whatever could drive the terminal or break the line."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__
