"""Carry a change in place to another process's copy of the object, part by part.

    parts.py           what an object's parts are, and which of them differ from a base
    shared_objects.py  the objects that both sides have, each with its base: its parts at the last exchange
    edits.py           new values for some parts, and how the receiver makes them
    array_data.py      the data of arrays and tensors

Each side compares only with its own base, so no digest has to be equal in two processes.
"""
