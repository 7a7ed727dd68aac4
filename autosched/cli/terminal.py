"""Names come from files, which must not be able to steer the terminal."""


def printable(text: str) -> str:
    return "".join(filter(str.isprintable, text.replace("\n", " ")))
