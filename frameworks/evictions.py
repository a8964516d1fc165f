"""How the built-in frameworks word an eviction."""


def eviction_in_words(message: str) -> str:
    """To follow "the task was". `message` is that of the task's last update."""
    return message if message.startswith("evicted") else f"evicted: {message}".removesuffix(": ")
