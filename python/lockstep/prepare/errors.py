"""The error that only the user can cure."""


class BadInput(Exception):
    """The program exits with 2. The message names the place, the cause and a remedy."""
