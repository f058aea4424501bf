"""Formatting of counts, durations and untrusted text for messages."""


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def escape_unprintable(text: str) -> str:
    """Escape the line breaks, terminal control codes and other unprintable characters in `text`."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    minutes = round(seconds / 60)
    return f"{minutes} min" if minutes < 90 else f"{minutes // 60} h {minutes % 60} min"
