"""The exception for a failure after a search has started. Invalid input raises `InputError` instead."""


class SearchFailed(Exception):
    pass
